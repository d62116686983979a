// The cosine and sine of each token's angles, a thread to each of `size` = tokens x pairs. Constants: THREADS.
#include "basics.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
turns_at(const int* positions, const float* omega, int pairs, int size, float2* turns) {
    take_turn();
    const u32 item = blockIdx.x * THREADS + threadIdx.x;
    if (item >= (u32)size) return;
    const float angle = positions[item / pairs] * omega[item % pairs];
    turns[item] = make_float2(cosf(angle), sinf(angle));
}
