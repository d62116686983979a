// The way into every cache. See store.cuh. Further constants: HEADS, THREADS.
#include "store.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
store(Records records, const int* rows, int count, const bf16* x, int token_stride, int head_stride,
      const float4* turns, const bf16* gain, float eps) {
    uint4 gains[VECTORS];
    load_gains(gain, gains);
    take_turn();

    // Lanes beyond the last row repeat it, and write nothing.
    const int wanted = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, item = min(wanted, count - 1);
    const i64 token = item / HEADS, head = item % HEADS;
    store_row(records, wanted < count ? rows[item] : -1, x + token * token_stride + head * head_stride,
              turns + token * (ROTARY / 4), gains, eps);
}
