// The choice of experts, a block to a token. See routing.cuh.
#include "routing.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) route(const Router r, const float* logits, int stride) {
    const Biases biases = load_biases(r);
    take_turn();
    route_token(r, biases, logits + (i64)blockIdx.x * stride, blockIdx.x);
}
