// Moves a layer's inputs to pinned memory, and the host's results back. The twins are in kernels/ferry.py.
//
// A row has VECTORS pieces of 16 bytes, and a token ACTIVE choices. One kernel costs less than the copies it replaces.
#include "basics.cuh"

struct Asked {
    uint4* x;  // May be null, in a copy.
    int* chosen;
    float* weights;
};

// A block for each token.
extern "C" __global__ void post(const Asked asked, const int* position, const i64* places, int experts,
                                const Asked host, const Asked kept, i64* table, uint4* terms,
                                volatile i64* ready, u32* ticket) {
    take_turn();
    const i64 token = blockIdx.x;
    const bool padding = position[token] < 0;
    for (int e = token * blockDim.x + threadIdx.x; e < experts; e += gridDim.x * blockDim.x) table[e] = places[e];
    for (i64 pair = token * ACTIVE + threadIdx.x; pair < (token + 1) * ACTIVE; pair += blockDim.x) {
        host.chosen[pair] = kept.chosen[pair] = padding ? -1 : asked.chosen[pair];
        host.weights[pair] = kept.weights[pair] = asked.weights[pair];
    }
    for (i64 at = token * VECTORS + threadIdx.x; at < (token + 1) * VECTORS; at += blockDim.x) {
        if (host.x) host.x[at] = asked.x[at];
        if (kept.x) kept.x[at] = asked.x[at];
    }
    for (int choice = 0; choice < ACTIVE; ++choice)
        if (padding || asked.chosen[token * ACTIVE + choice] < 0)
            for (int at = threadIdx.x; at < VECTORS; at += blockDim.x)
                terms[(token * (ACTIVE + 1) + choice) * VECTORS + at] = make_uint4(0, 0, 0, 0);
    if (!ready) return;
    __syncthreads();
    if (threadIdx.x) return;
    __threadfence_system();
    if (gridDim.x == 1) *ready = 1;
    else if (atomicInc(ticket, gridDim.x - 1) == gridDim.x - 1) __threadfence_system(), *ready = 1;
}

// The count is negative while the CPU is still at work. Its threads need nothing from the GPU or Python to finish.
extern "C" __global__ void collect(const uint4* results, const volatile int* pairs, uint4* terms) {
    take_turn();
    __shared__ int count;
    if (threadIdx.x == 0) {
        int seen;
        do seen = pairs[0];
        while (seen < 0);
        count = seen;
        if (seen) __threadfence_system();
    }
    __syncthreads();
    for (i64 row = blockIdx.x; row < count; row += gridDim.x) {
        const i64 pair = pairs[1 + row];
        for (int at = threadIdx.x; at < VECTORS; at += blockDim.x)
            terms[(pair + pair / ACTIVE) * VECTORS + at] = __ldcv(results + row * VECTORS + at);
    }
}
