// The router's product for a few tokens. The last block to finish chooses their experts.
#include "gemv.cuh"
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) gemv_route(const Product p, const Router r, u32* ticket) {
    const Biases biases = load_biases(r);
    multiply_rows(p, nullptr, blockIdx.x);
    if (!arrives_last(ticket, BLOCKS)) return;
    for (int token = 0; token < p.tokens; ++token) {
        route_token(r, biases, (const float*)p.out + token * p.out_stride, token);
        __syncthreads();
    }
}
