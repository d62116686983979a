// A product of the shared expert and the same one of the routed experts, for a few tokens. See gemv.cuh.
#include "decode.cuh"

namespace dense {
#include "gemv.cuh"
}
namespace routed {
#include "gemv.cuh"
}
static_assert(dense::THREADS == routed::THREADS);

extern "C" __global__ void __launch_bounds__(dense::THREADS)
    gemv_experts(const dense::Product shared, const routed::Product others, const int* chosen) {
    if (blockIdx.x < dense::BLOCKS) dense::multiply_rows(shared, nullptr, blockIdx.x);
    else routed::multiply_rows(others, chosen, blockIdx.x - dense::BLOCKS);
}
