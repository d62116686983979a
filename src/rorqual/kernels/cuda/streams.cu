// Single-pass mHC for STREAMS streams of WIDTH channels: two kernels, or one for a few tokens.
#include "basics.cuh"

constexpr int MIXES = STREAMS * (STREAMS + 2), JOINED = STREAMS * WIDTH;
constexpr int MIX_TILES = ceil_div(MIXES, 8), SUMS = MIXES + 1;  // The last sum is of squares.
constexpr int WARPS = 8, WARP_CHANNELS = 64, SLICES = ceil_div(JOINED, WARPS * WARP_CHANNELS);

// Divides each row of a square matrix by its sum, or each column.
template <bool COLUMNS> DEVICE void normalise(float (&c)[STREAMS][STREAMS], float eps) {
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
        float sum = eps;
#pragma unroll
        for (int j = 0; j < STREAMS; ++j) sum += COLUMNS ? c[j][i] : c[i][j];
        const float inverse = fast_inverse(sum);
#pragma unroll
        for (int j = 0; j < STREAMS; ++j) (COLUMNS ? c[j][i] : c[i][j]) *= inverse;
    }
}

// From one token's sums to its read weights, write weights and mixing matrix, in one thread.
DEVICE void finish_token(const float* sums, const float* scale, const float* base, float* out) {
    const float inverse_rms = rsqrtf(sums[MIXES] / JOINED + NORM_EPS);
    auto logit = [&](int kind, int i) { return scale[kind] * (sums[i] * inverse_rms) + base[i]; };
    float c[STREAMS][STREAMS];
#pragma unroll
    for (int i = 0; i < STREAMS; ++i) {
        float largest = -infinity();
#pragma unroll
        for (int j = 0; j < STREAMS; ++j) largest = fmaxf(largest, c[i][j] = logit(2, (2 + i) * STREAMS + j));
#pragma unroll
        for (int j = 0; j < STREAMS; ++j) c[i][j] = __expf(c[i][j] - largest);
    }
    normalise<false>(c, 0.f);
#pragma unroll
    for (int i = 0; i < STREAMS * STREAMS; ++i) c[i / STREAMS][i % STREAMS] += MIX_EPS;
    normalise<true>(c, MIX_EPS);
#pragma unroll 1
    for (int round = 1; round < ROUNDS; ++round) normalise<false>(c, MIX_EPS), normalise<true>(c, MIX_EPS);
    float weights[2 * STREAMS];
#pragma unroll
    for (int i = 0; i < STREAMS; ++i)
        weights[i] = sigmoid(logit(0, i)) + MIX_EPS, weights[STREAMS + i] = 2.f * sigmoid(logit(1, STREAMS + i));
#pragma unroll
    for (int i = 0; i < MIXES; ++i) out[i] = i < 2 * STREAMS ? weights[i] : c[i / STREAMS - 2][i % STREAMS];
}

// A lane's 8 channels of one row of fn as B fragments: bf16, and what that rounding left over.
DEVICE void split_weights(const float* from, bool inside, u32 (&high)[4], u32 (&low)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float2 pair = inside ? ((const float2*)from)[i] : make_float2(0.f, 0.f);
        high[i] = pack_bf16(pair.x, pair.y);
        low[i] = pack_bf16(pair.x - low_half(high[i]), pair.y - high_half(high[i]));
    }
}

// A block projects one slice of the joined streams for `share` tokens, and the last block of those tokens adds up the
// slices and runs Sinkhorn. That one returns true, and has written their `coefficients`, [share, MIXES].
//
// They depend only on the sublayer's input, so this can run alongside the sublayer's last kernel.
template <class Turn>
DEVICE bool find_coefficients(const bf16* streams, const float* fn, const float* scale, const float* base,
                              float* partials, u32* tickets, float* coefficients, int tokens, int share, Turn turn) {
    float* sums = (float*)dynamic_shared();  // [WARPS * 16, SUMS]
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, g = lane / 4, t = lane % 4;
    const int channel = (blockIdx.x * WARPS + warp) * WARP_CHANNELS + t * 8;
    const int first = blockIdx.y * share, count = min(share, tokens - first);

    // Both operands give a lane 8 neighbouring channels: the order within a sum is free.
    u32 high[2][MIX_TILES][4], low[2][MIX_TILES][4];
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int m = 0; m < MIX_TILES; ++m) {
            const int row = m * 8 + g, at = channel + half * 32;
            split_weights(fn + (i64)row * JOINED + at, row < MIXES && at < JOINED, high[half][m], low[half][m]);
        }
    turn();

    uint4 next[2][2];
    auto load = [&](int top) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int token = top + g + i % 2 * 8, at = channel + i / 2 * 32;
            next[i / 2][i % 2] = token < count && at < JOINED
                                     ? *(const uint4*)(streams + (i64)(first + token) * JOINED + at)
                                     : make_uint4(0, 0, 0, 0);
        }
    };
    load(0);
    for (int top = 0; top < count; top += 16) {
        const uint4 z[2][2] = {{next[0][0], next[0][1]}, {next[1][0], next[1][1]}};
        load(top + 16);
        float dots[MIX_TILES][4] = {}, squares[2][4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const uint4 upper = z[i / 2][0], lower = z[i / 2][1];
            const u32 a[4] = {i % 2 ? upper.z : upper.x, i % 2 ? lower.z : lower.x, i % 2 ? upper.w : upper.y,
                              i % 2 ? lower.w : lower.y};
#pragma unroll
            for (int m = 0; m < MIX_TILES; ++m) {
                mma(dots[m], a, low[i / 2][m][i % 2 * 2], low[i / 2][m][i % 2 * 2 + 1]);
                mma(dots[m], a, high[i / 2][m][i % 2 * 2], high[i / 2][m][i % 2 * 2 + 1]);
            }
            // The tokens times themselves: the squares are on the diagonal.
            mma(squares[0], a, a[0], a[2]), mma(squares[1], a, a[1], a[3]);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float* row = sums + (warp * 16 + half * 8 + g) * SUMS;
#pragma unroll
            for (int i = 0; i < MIX_TILES * 2; ++i)
                if (const int mix = i / 2 * 8 + t * 2 + i % 2; mix < MIXES) row[mix] = dots[i / 2][half * 2 + i % 2];
            if (t == g / 2) row[MIXES] = g % 2 ? squares[half][half * 2 + 1] : squares[half][half * 2];
        }
        __syncthreads();
        for (int i = threadIdx.x; i < min(16, count - top) * SUMS; i += WARPS * 32) {
            float sum = 0.f;
#pragma unroll
            for (int w = 0; w < WARPS; ++w) sum += sums[w * 16 * SUMS + i];
            __stcg(partials + ((i64)blockIdx.x * tokens + first + top) * SUMS + i, sum);
        }
        __syncthreads();
    }

    if (!arrives_last(tickets + blockIdx.y, SLICES)) return false;
    for (int i = threadIdx.x; i < count * SUMS; i += WARPS * 32) {
        float sum = 0.f;
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) sum += __ldcg(partials + ((i64)slice * tokens + first) * SUMS + i);
        sums[i] = sum;
    }
    __syncthreads();
    if (threadIdx.x < count) finish_token(sums + threadIdx.x * SUMS, scale, base, coefficients + threadIdx.x * MIXES);
    return true;
}

extern "C" __global__ void __launch_bounds__(WARPS * 32)
    mix_coefficients(const bf16* streams, const float* fn, const float* scale, const float* base, float* partials,
                     u32* tickets, float* coefficients, int tokens, int share, int early) {
    coefficients += (i64)blockIdx.y * share * MIXES;
    auto turn = [&] { early ? start_next_kernel() : take_turn(); };
    const bool last = find_coefficients(streams, fn, scale, base, partials, tickets, coefficients, tokens, share, turn);
    if (last && early) wait_for_inputs();  // The next kernel waits only for this one.
}

// A block takes a token. With TERMS, it writes their sum to the streams and mixes them. Given a gain, it then reads the
// next sublayer's input. A token's coefficients start with its read weights, which are all it has without TERMS.
//
// If FOUND, this block has put them in `c`. Otherwise they are fetched from `coefficients`.
template <int THREADS, bool FOUND>
DEVICE void mix_token(i64 token, const bf16* streams, const bf16* terms, const float* coefficients, float* c,
                      const bf16* gain, bf16* mixed, float* read_weights, bf16* x) {
    constexpr int PASSES = ceil_div(WIDTH / 8, THREADS), COEFFICIENTS = FOUND ? 0 : TERMS ? MIXES : STREAMS;
    __shared__ float scratch[32];
    uint4 gains[PASSES], reads[PASSES], sums[PASSES];
    u32 olds[PASSES][STREAMS][4];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass)
        if (const int at = pass * THREADS + threadIdx.x; gain && at < WIDTH / 8) gains[pass] = ((const uint4*)gain)[at];
    if (!FOUND) take_turn();
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        const int safe = min((pass * THREADS + (int)threadIdx.x) * 8, WIDTH - 8);
#pragma unroll
        for (int i = 0; i < STREAMS; ++i) {
            const uint4 chunk = *(const uint4*)(streams + token * JOINED + i * WIDTH + safe);
            u32(&old)[4] = olds[pass][i];
            old[0] = chunk.x, old[1] = chunk.y, old[2] = chunk.z, old[3] = chunk.w;
        }
    }
    if (FOUND) take_turn();
    for (int i = threadIdx.x; i < COEFFICIENTS; i += THREADS) c[i] = coefficients[token * COEFFICIENTS + i];
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        const int safe = min((pass * THREADS + (int)threadIdx.x) * 8, WIDTH - 8);
        float y[8] = {};
#pragma unroll
        for (int term = 0; term < TERMS; ++term) {
            float values[8];
            load8(terms + (token * TERMS + term) * WIDTH + safe, values);
#pragma unroll
            for (int k = 0; k < 8; ++k) y[k] += values[k];
        }
        sums[pass] = pack8(y);
    }
    __syncthreads();

    float squares = 0.f;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        const int at = (pass * THREADS + threadIdx.x) * 8;
        const u32(&old)[STREAMS][4] = olds[pass];
        float y[8];
        unpack8(sums[pass], y);
        float read[8] = {};
#pragma unroll
        for (int j = 0; j < STREAMS; ++j) {
            u32 now[4];
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                now[k] = old[j][k];
                if constexpr (TERMS > 0) {
                    float u = c[STREAMS + j] * y[2 * k], v = c[STREAMS + j] * y[2 * k + 1];
#pragma unroll
                    for (int i = 0; i < STREAMS; ++i) {
                        const float share = c[(2 + i) * STREAMS + j];
                        u += share * low_half(old[i][k]), v += share * high_half(old[i][k]);
                    }
                    now[k] = pack_bf16(u, v);
                }
                read[2 * k] += c[j] * low_half(now[k]), read[2 * k + 1] += c[j] * high_half(now[k]);
            }
            if (TERMS && at < WIDTH)
                *(uint4*)(mixed + token * JOINED + j * WIDTH + at) = make_uint4(now[0], now[1], now[2], now[3]);
        }
        unpack8(reads[pass] = pack8(read), read);
#pragma unroll
        for (int k = 0; k < 8; ++k) squares += at < WIDTH ? read[k] * read[k] : 0.f;
    }
    if (TERMS && threadIdx.x < STREAMS) read_weights[token * STREAMS + threadIdx.x] = c[threadIdx.x];
    if (!gain) return;

    const float inverse_rms = rsqrtf(block_sum(squares, scratch) / WIDTH + NORM_EPS);
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
        const int at = (pass * THREADS + threadIdx.x) * 8;
        if (at >= WIDTH) break;
        float read[8], factors[8];
        unpack8(reads[pass], read), unpack8(gains[pass], factors);
#pragma unroll
        for (int k = 0; k < 8; ++k) read[k] = read[k] * inverse_rms * factors[k];
        store8(x + token * WIDTH + at, read);
    }
}

constexpr int TOKEN_THREADS = WIDTH / 8 <= 1024 ? ceil_div(WIDTH / 8, 32) * 32 : 1024;

extern "C" __global__ void __launch_bounds__(TOKEN_THREADS)
    mix_streams(const bf16* streams, const bf16* terms, const float* coefficients, const bf16* gain, bf16* mixed,
                float* read_weights, bf16* x) {
    __shared__ float c[MIXES];
    mix_token<TOKEN_THREADS, false>(blockIdx.x, streams, terms, coefficients, c, gain, mixed, read_weights, x);
}

// Both at once. Each token has its own blocks, of which the last stays to wait for the sublayer's terms.
extern "C" __global__ void __launch_bounds__(WARPS * 32, HOPPER ? 2 : 1)
    write_streams(const bf16* streams, const float* fn, const float* scale, const float* base, float* partials,
                  u32* tickets, const bf16* terms, const bf16* gain, bf16* mixed, float* read_weights, bf16* x) {
    __shared__ float c[MIXES];
    if (find_coefficients(streams, fn, scale, base, partials, tickets, c, gridDim.y, 1, [] {}))
        mix_token<WARPS * 32, true>(blockIdx.y, streams, terms, nullptr, c, gain, mixed, read_weights, x);
}
