// The best K columns of each row of bf16 scores. Constants: K, CAPACITY (above K), THREADS.
//
// One block selects from a stretch of scores in three steps:
//  1. It deals the scores into 8 x THREADS groups. The K-th best of their maxima is a bound that K scores reach, and
//     usually few more, so nearly all scores are only ever compared.
//  2. It lists the columns that reach the bound, in order. If the list fills, it is pruned and the bound rises.
//  3. It prunes the list to K by a radix select. The order of columns is kept throughout, which settles ties.
// A long row is first cut into segments, each with a block of its own, and then their survivors are selected from.
#include "basics.cuh"

constexpr int WARPS = THREADS / 32, BINS = 256;
// A thread's share of a full list, of a list as the bound usually leaves it, and of the result.
constexpr int FULL_SHARE = CAPACITY / THREADS, USUAL_SHARE = ceil_div(K + K / 2, THREADS);
constexpr int RESULT_SHARE = ceil_div(K, THREADS);
constexpr u32 NO_KEY = 0, ZERO_KEY = 0x8000;
static_assert(CAPACITY % THREADS == 0 && CAPACITY > K && CAPACITY < 1 << 16);

// 16-bit integers in the order of the scores, all above NO_KEY. The zeros are equal, and NaNs come first.
DEVICE u32 key_of(u32 bits) {
    const u32 size = min(bits & 0x7fff, 0x7f81u);
    const bool negative = bits - 0x8000 <= 0x7f80;
    return ZERO_KEY + (negative ? 0u - size : size);
}

DEVICE float score_of(u32 key) { return low_half(key < ZERO_KEY ? 0x8000 | (ZERO_KEY - key) : key - ZERO_KEY); }

// The sum over this lane and those before it.
DEVICE u32 running_sum(u32 x) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(ALL_LANES, x, distance);
        if (threadIdx.x % 32 >= distance) x += earlier;
    }
    return x;
}

struct Sums { u32 before, total; };

// The sum over the threads before this one, and over the block.
DEVICE Sums scan(u32 x) {
    __shared__ u32 warp_totals[WARPS];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, running = running_sum(x);
    if (lane == 31) warp_totals[warp] = running;
    __syncthreads();
    const u32 total = lane < WARPS ? warp_totals[lane] : 0;
    __syncthreads();
    return {running - x + __reduce_add_sync(ALL_LANES, lane < warp ? total : 0), __reduce_add_sync(ALL_LANES, total)};
}

// Where the best few end: all above `key` are in, and so are `ties` of those equal to it.
struct Cut { u32 key, ties; };

// The cut after `wanted` items of a histogram whose best bin is first. Every warp finds it, which saves a barrier.
DEVICE Cut cut_histogram(const u32* histogram, u32 wanted) {
    const u32 lane = threadIdx.x % 32;
    const uint4 a = ((const uint4*)histogram)[2 * lane], b = ((const uint4*)histogram)[2 * lane + 1];
    const u32 bins[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, mine = a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
    u32 seen = running_sum(mine) - mine, whole_bins = 0, above = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        seen += bins[i];
        if (seen < wanted) ++whole_bins, above = seen;
    }
    return {BINS - 1 - __reduce_add_sync(ALL_LANES, whole_bins), wanted - __reduce_max_sync(ALL_LANES, above)};
}

// The cut after the best K of the block's keys, a byte at a time. A barrier must come between two calls.
template <int N> DEVICE Cut find_cut(const u32 (&keys)[N]) {
    __shared__ __align__(16) u32 histograms[2 * BINS];
    for (int bin = threadIdx.x; bin < 2 * BINS; bin += THREADS) histograms[bin] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i)
        if (keys[i] != NO_KEY) atomicAdd(&histograms[BINS - 1 - keys[i] / BINS], 1u);
    __syncthreads();
    const Cut high = cut_histogram(histograms, K);
#pragma unroll
    for (int i = 0; i < N; ++i)
        if (keys[i] / BINS == high.key) atomicAdd(&histograms[2 * BINS - 1 - keys[i] % BINS], 1u);
    __syncthreads();
    const Cut low = cut_histogram(histograms + BINS, high.ties);
    return {high.key * BINS + low.key, low.ties};
}

// A score that at least K of `count` reach. Leaving out NaNs and a last, partial vector can only lower it.
DEVICE float find_bound(const bf16* scores, int count) {
    constexpr int IN_FLIGHT = 4;
    constexpr u32 LOWEST = 0xff80ff80u;
    if (K > 8 * THREADS) return -infinity();
    float best[8];
    unpack8(make_uint4(LOWEST, LOWEST, LOWEST, LOWEST), best);
#pragma unroll 1
    for (int first = threadIdx.x; first < count / 8; first += IN_FLIGHT * THREADS) {
        uint4 vectors[IN_FLIGHT];
#pragma unroll
        for (int v = 0; v < IN_FLIGHT; ++v) {
            // A vector that is read twice stays in its groups, so no score counts twice.
            const int index = first + v * THREADS;
            vectors[v] = ((const uint4*)scores)[index < count / 8 ? index : first];
        }
#pragma unroll
        for (int v = 0; v < IN_FLIGHT; ++v) {
            float x[8];
            unpack8(vectors[v], x);
#pragma unroll
            for (int i = 0; i < 8; ++i) best[i] = fmaxf(best[i], x[i]);
        }
    }
    u32 keys[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) keys[i] = key_of(__float_as_uint(best[i]) >> 16);
    return score_of(find_cut(keys).key);
}

// Cuts a list of `held` columns, at most SHARE a thread, down to the best K, in order. Returns the worst one's key.
template <int SHARE> DEVICE u32 prune(const bf16* scores, int* list, int held) {
    const int share = ceil_div(held, THREADS), first = threadIdx.x * share, mine = min(share, held - first);
    int columns[SHARE];
    u32 keys[SHARE];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SHARE; ++i) columns[i] = i < mine ? list[first + i] : 0;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) keys[i] = scores[columns[i]].bits;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) keys[i] = i < mine ? key_of(keys[i]) : NO_KEY;
    const Cut cut = find_cut(keys);

    u32 counts = 0;  // Of keys above the cut, and in the high half of those equal to it.
#pragma unroll
    for (int i = 0; i < SHARE; ++i) counts += (keys[i] > cut.key) + ((keys[i] == cut.key) << 16);
    const u32 before = scan(counts).before;
    u32 ties = before >> 16, at = (before & 0xffff) + min(ties, cut.ties);
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
        const bool tied = keys[i] == cut.key, kept = (keys[i] > cut.key) | (tied & (ties < cut.ties));
        if (kept) list[at] = columns[i];
        at += kept, ties += tied;
    }
    return cut.key;
}

// Those of 32 scores, among the bits of `asked`, that are not below the bound. A NaN on either side passes.
DEVICE u32 reaching(const bf16* scores, u32 asked, float bound) {
    uint4 vectors[4];
#pragma unroll
    for (int v = 0; v < 4; ++v) vectors[v] = asked >> 8 * v ? ((const uint4*)scores)[v] : make_uint4(0, 0, 0, 0);
    u32 below = 0;
#pragma unroll
    for (int v = 0; v < 4; ++v) {
        float x[8];
        unpack8(vectors[v], x);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            if (x[i] < bound) below |= 1u << (8 * v + i);
    }
    return asked & ~below;
}

// Lists, in order, at most CAPACITY columns that include the best K. Returns how many.
DEVICE int list_candidates(const bf16* scores, int count, int* list) {
    float bound = find_bound(scores, count);
    int held = 0;
    for (int tile = 0; tile < count; tile += 32 * THREADS) {
        const int first = tile + 32 * threadIdx.x, visible = count - first;
        u32 waiting = visible >= 32 ? ~0u : visible > 0 ? (1u << visible) - 1 : 0;
        while (true) {
            waiting = reaching(scores + first, waiting, bound);
            const Sums sums = scan(__popc(waiting));
            for (int at = held + sums.before; waiting && at < CAPACITY; waiting &= waiting - 1)
                list[at++] = first + __ffs(waiting) - 1;
            held += sums.total;
            if (held <= CAPACITY) break;
            // All that is left comes later than the list, so it would lose a tie.
            bound = score_of(prune<FULL_SHARE>(scores, list, CAPACITY) + 1);
            held = K;
        }
    }
    return held;
}

// The best min(count, K) columns, in increasing order, in shared memory.
DEVICE const int* select_best(const bf16* scores, int count) {
    int* list = (int*)dynamic_shared();
    int held = count;
    if (count > CAPACITY) {
        held = list_candidates(scores, count, list);
    } else {
#pragma unroll
        for (int i = 0; i < FULL_SHARE; ++i) list[i * THREADS + threadIdx.x] = i * THREADS + threadIdx.x;
    }
    if (held > USUAL_SHARE * THREADS) prune<FULL_SHARE>(scores, list, held);
    else if (held > K) prune<USUAL_SHARE>(scores, list, held);
    __syncthreads();
    return list;
}

// The length of a row's segments, or 0 if it is not worth cutting. Only the last can have fewer than K columns.
// `shortest` is at least K, and a multiple of 8.
DEVICE int segment_length(int count, int segments, int shortest) {
    return segments > 1 && count > 2 * shortest ? max(shortest, 8 * ceil_div(count, 8 * segments)) : 0;
}

// Grid (tokens, segments). A row's survivors lie side by side, in order; `origins` are their columns.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
top_k_segments(const bf16* scores, int stride, const int* counts, int width, int shortest, bf16* survivors,
               int* origins, int survivor_stride) {
    take_turn();
    const i64 token = blockIdx.x;
    const int count = min(counts[token], width), length = segment_length(count, gridDim.y, shortest);
    const int first = blockIdx.y * length, mine = min(length, count - first);
    if (mine <= 0) return;
    scores += token * stride + first;
    const int* best = select_best(scores, mine);
    const i64 start = token * survivor_stride + blockIdx.y * K;
    const int kept = min(mine, K);
    bf16 values[RESULT_SHARE];
#pragma unroll
    for (int i = 0; i < RESULT_SHARE; ++i) values[i] = scores[best[min(i * THREADS + (int)threadIdx.x, kept - 1)]];
#pragma unroll
    for (int i = 0; i < RESULT_SHARE; ++i) {
        const int at = i * THREADS + threadIdx.x;
        if (at < kept) survivors[start + at] = values[i], origins[start + at] = first + best[at];
    }
}

// A block to a token. It selects from the survivors if the row was cut, and otherwise from the row itself.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
top_k(const bf16* scores, int stride, const int* counts, int width, int shortest, const bf16* survivors,
      const int* origins, int survivor_stride, int segments, int* picks) {
    take_turn();
    const i64 token = blockIdx.x;
    int count = min(counts[token], width);
    const int length = segment_length(count, segments, shortest);
    if (length) count = count / length * K + min(count % length, K);
    const int* best = select_best(length ? survivors + token * survivor_stride : scores + token * stride, count);
    int columns[RESULT_SHARE];
#pragma unroll
    for (int i = 0; i < RESULT_SHARE; ++i) {
        const int at = i * THREADS + threadIdx.x;
        columns[i] = at < min(count, K) ? best[at] : -1;
        if (length && columns[i] >= 0) columns[i] = origins[token * survivor_stride + columns[i]];
    }
#pragma unroll
    for (int i = 0; i < RESULT_SHARE; ++i)
        if (i * THREADS + threadIdx.x < K) picks[token * K + i * THREADS + threadIdx.x] = columns[i];
}
