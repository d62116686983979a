// Engram's hashes, its table rows and its gate. Constants: ORDER, WIDTH and THREADS; each kernel says which it uses.
#include "norm.cuh"
#include "quantise.cuh"

constexpr int IMAGE_CLASS = -1;

// A thread to each of the `size` = tokens x columns rows. ORDER is the length of the longest n-gram.
extern "C" __global__ void __launch_bounds__(THREADS)
hash_ngrams(const int* history, const int* recent, const i64* multipliers, const i64* primes, const i64* offsets,
            int pad_class, int columns, int size, i64* rows) {
    take_turn();
    const u32 item = blockIdx.x * THREADS + threadIdx.x;
    if (item >= (u32)size) return;
    const int column = item % columns, length = 2 + column / (columns / (ORDER - 1));
    const i64 token = item / columns, prime = primes[column], offset = offsets[column];
    u64 hash = 0;
    bool cut = false;
#pragma unroll
    for (int back = 0; back < ORDER; ++back) {
        const int row = recent[token * ORDER + ORDER - 1 - back], found = history[max(row, 0)];
        cut |= (row < 0) | (found == IMAGE_CLASS);
        const u64 product = (u64)(cut ? pad_class : found) * (u64)multipliers[back];
        hash ^= back < length ? product : 0;
    }
    const i64 remainder = (i64)hash % prime;
    rows[item] = remainder + (remainder < 0 ? prime : 0) + offset;
}

// A thread to each 16 bytes of `count` rows of WIDTH. The table is across the bus, where latency is everything:
// neighbouring lanes make whole requests, and nothing is waited for until a row's codes and scales are both asked for.
extern "C" __global__ void __launch_bounds__(THREADS)
fetch_rows(const u8* codes, const u8* scales, const i64* rows, int count, bf16* out) {
    constexpr int PIECES = WIDTH / 16;
    take_turn();
    const i64 item = (i64)blockIdx.x * THREADS + threadIdx.x;
    if (item / PIECES >= count) return;
    const i64 piece = rows[item / PIECES] * PIECES + item % PIECES;
    const uint4 packed = ((const uint4*)codes)[piece];
    const float scale = decode_e8m0(scales[piece >> 1]);
    const u32 words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        float x[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = decode_e4m3(words[2 * half + i / 4] >> i % 4 * 8) * scale;
        store8(out + 16 * item + 8 * half, x);
    }
}

// The sigmoid of the signed square root.
DEVICE float gate_of(float agreement) {
    const float size = fabsf(agreement) < 1e-6f ? 1e-6f : fabsf(agreement);
    return 1.f / (1.f + expf(-copysignf(sqrtf(size), agreement)));
}

// A block to each of a token's `count` streams of WIDTH. Those blocks are neighbours, so they share the value in L2.
extern "C" __global__ void __launch_bounds__(THREADS)
gate_streams(const bf16* streams, int token_stride, int stream_stride, int count, const bf16* memory,
             int memory_stride, const bf16* query_gain, const bf16* key_gain, const int* is_image, float eps,
             bf16* out) {
    constexpr int VECTORS = ceil_div(WIDTH / 8, THREADS);
    __shared__ float scratch[3][32];
    const i64 token = blockIdx.x / count, stream = blockIdx.x % count;
    uint4 gains[VECTORS][2], xs[VECTORS], keys[VECTORS], values[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
        gains[v][0] = load_vector<WIDTH>(query_gain + stream * WIDTH, v * THREADS + threadIdx.x);
        gains[v][1] = load_vector<WIDTH>(key_gain + stream * WIDTH, v * THREADS + threadIdx.x);
    }
    take_turn();

    const bool in_image = is_image[token] != 0;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
        const int index = v * THREADS + threadIdx.x;
        xs[v] = load_vector<WIDTH>(streams + token * token_stride + stream * stream_stride, index);
        keys[v] = load_vector<WIDTH>(memory + token * memory_stride + stream * WIDTH, index);
        values[v] = load_vector<WIDTH>(memory + token * memory_stride + count * WIDTH, index);
    }
    float dot = 0.f;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
        float x[8], key[8], first[8], second[8];
        unpack8(xs[v], x), unpack8(keys[v], key), unpack8(gains[v][0], first), unpack8(gains[v][1], second);
#pragma unroll
        for (int i = 0; i < 8; ++i) dot += x[i] * first[i] * second[i] * key[i];
    }
    float agreement = block_sum(dot, scratch[0]);
    agreement *= inverse_rms<WIDTH>(block_sum(sum_of_squares(xs), scratch[1]), eps);
    agreement *= inverse_rms<WIDTH>(block_sum(sum_of_squares(keys), scratch[2]), eps);
    const float gate = in_image ? 0.f : gate_of(agreement * (1.f / sqrtf((float)WIDTH)));
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
        const int index = v * THREADS + threadIdx.x;
        float x[8], value[8];
        unpack8(xs[v], x), unpack8(values[v], value);
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] += __fmul_rn(gate, value[i]);
        if (index < WIDTH / 8) store8(out + (i64)blockIdx.x * WIDTH + 8 * index, x);
    }
}
