// The best score in each block of columns. Constants: BLOCK, THREADS.
#include "basics.cuh"

DEVICE float best_of(const bf16* scores) {
    float best = -infinity();
    if constexpr (BLOCK % 8 == 0) {
#pragma unroll 4
        for (int first = 0; first < BLOCK; first += 8) {
            float x[8];
            load8(scores + first, x);
#pragma unroll
            for (int i = 0; i < 8; ++i) best = fmaxf(best, x[i]);
        }
    } else {
        for (int i = 0; i < BLOCK; ++i) best = fmaxf(best, to_float(scores[i]));
    }
    return best;
}

// Grid (tokens, slices). Only the newest block can be partly visible, and its score is infinite, so it is never read.
extern "C" __global__ void __launch_bounds__(THREADS)
block_scores(const bf16* scores, int stride, const int* counts, int width, bf16* out, int out_stride) {
    constexpr int IN_FLIGHT = 4;
    take_turn();
    const i64 token = blockIdx.x;
    const int count = min(counts[token], width);
    const int step = gridDim.y * THREADS, thread = blockIdx.y * THREADS + threadIdx.x;
    if (count <= 0) return;
    const int newest = (count - 1) / BLOCK;
    scores += token * stride, out += token * out_stride;
    if (thread == 0) out[newest] = to_bf16(infinity());
    for (int first = thread; first < newest; first += IN_FLIGHT * step) {
        float best[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) best[i] = best_of(scores + min(first + i * step, newest - 1) * BLOCK);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            if (first + i * step < newest) out[first + i * step] = to_bf16(best[i]);
    }
}
