// RMS normalisation, a block to a row. Constants: WIDTH, THREADS.
#include "norm.cuh"

constexpr int VECTORS = ceil_div(WIDTH / 8, THREADS);

extern "C" __global__ void __launch_bounds__(THREADS)
rms_norm(const bf16* x, int stride, const bf16* gain, float eps, bf16* out) {
    __shared__ float scratch[32];
    uint4 gains[VECTORS], vectors[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) gains[v] = load_vector<WIDTH>(gain, v * THREADS + threadIdx.x);
    take_turn();

    const i64 token = blockIdx.x;
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) vectors[v] = load_vector<WIDTH>(x + token * stride, v * THREADS + threadIdx.x);
    const float inverse = inverse_rms<WIDTH>(block_sum(sum_of_squares(vectors), scratch), eps);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
        const int index = v * THREADS + threadIdx.x;
        if (index < WIDTH / 8) ((uint4*)(out + token * WIDTH))[index] = normalise(vectors[v], inverse, gains[v]);
    }
}
