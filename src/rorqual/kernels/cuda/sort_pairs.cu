// Groups the pairs of token and expert by expert, and cuts each expert's into batches of at most `batch`. One block.
//
// The order within an expert varies from run to run. No result does, since a product's columns are independent.
// With SPARSE, the pairs of absent experts are left out.
// Given `ready`, the next kernels start before the router has ended. It is 0 from then until the batches are there.
#include "basics.cuh"

constexpr int THREADS = 1024, SHARE = ceil_div(EXPERTS, 32);

// The sum over the lanes before this one.
DEVICE int sum_before(int value) {
    int sum = value;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        if (threadIdx.x % 32 >= distance) sum += earlier;
    }
    return sum - value;
}

extern "C" __global__ void __launch_bounds__(THREADS)
sort_pairs(const int* chosen, int count, int batch, int* pairs, int4* batches, const i64* places, volatile int* ready) {
    __shared__ int lengths[SHARE * 32], starts[SHARE * 32], first_batches[SHARE * 32];
    for (int expert = threadIdx.x; expert < SHARE * 32; expert += blockDim.x) lengths[expert] = 0;
    if (ready && threadIdx.x == 0) *ready = 0, __threadfence(), make_way();
    __syncthreads();
    take_turn();
#pragma unroll 8
    for (int pair = threadIdx.x; pair < count; pair += blockDim.x)
        if (!SPARSE || !is_absent(chosen[pair], places)) atomicAdd(lengths + chosen[pair], 1);
    __syncthreads();

    if (threadIdx.x < 32) {
        const int first = threadIdx.x * SHARE;
        int start = 0, number = 0;
        for (int e = first; e < first + SHARE; ++e) start += lengths[e], number += ceil_div(lengths[e], batch);
        start = sum_before(start), number = sum_before(number);
        for (int e = first; e < first + SHARE; ++e) {
            starts[e] = start, first_batches[e] = number;
            start += lengths[e], number += ceil_div(lengths[e], batch);
        }
        if (threadIdx.x == 31) batches[0] = make_int4(number, 0, 0, 0);
    }
    __syncthreads();
    for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x)
        for (int done = 0, number = first_batches[e]; done < lengths[e]; done += batch)
            batches[++number] = make_int4(e, starts[e] + done, min(batch, lengths[e] - done), 0);
    __syncthreads();
#pragma unroll 8
    for (int pair = threadIdx.x; pair < count; pair += blockDim.x)
        if (!SPARSE || !is_absent(chosen[pair], places)) pairs[atomicAdd(starts + chosen[pair], 1)] = pair;
    __syncthreads();
    if (ready && threadIdx.x == 0) __threadfence(), *ready = 1;
}
