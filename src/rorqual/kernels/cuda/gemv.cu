// One product for a few tokens. See gemv.cuh.
#include "gemv.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) gemv(const Product p, const int* chosen) {
    multiply_rows(p, chosen, blockIdx.x);
}
