// The product that makes a few tokens' query latents, of LATENT channels, and their window entries. The last block to
// finish normalises the first and stores the second, a warp to each.
#include "gemv.cuh"
#include "norm.cuh"
#include "quantise.cuh"
#include "records.cuh"

namespace window {
#include "store.cuh"
}

DEVICE void normalise_latent(const bf16* x, const bf16* gain, float eps, bf16* out) {
    constexpr int VECTORS = ceil_div(LATENT / 8, 32);
    uint4 gains[VECTORS], vectors[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
        const int index = v * 32 + threadIdx.x % 32;
        vectors[v] = load_vector<LATENT>(x, index), gains[v] = load_vector<LATENT>(gain, index);
    }
    const float inverse = inverse_rms<LATENT>(lane_sum(sum_of_squares(vectors)), eps);
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
        const int index = v * 32 + threadIdx.x % 32;
        if (index < LATENT / 8) ((uint4*)out)[index] = normalise(vectors[v], inverse, gains[v]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    gemv_latents(const Product p, const bf16* latent_gain, bf16* latents, const bf16* entry_gain, Records records,
                 const int* rows, const float4* turns, float eps, u32* ticket) {
    if constexpr (HOPPER)
        if (blockIdx.x == 0 && threadIdx.x == 0)
            prefetch_l2(latent_gain, LATENT * 2), prefetch_l2(entry_gain, window::WIDTH * 2);
    multiply_rows(p, nullptr, blockIdx.x);
    if (!arrives_last(ticket, BLOCKS)) return;
    for (int item = threadIdx.x / 32; item < 2 * p.tokens; item += THREADS / 32) {
        const int token = item / 2;
        const bf16* x = (const bf16*)p.out + token * p.out_stride;
        if (item % 2) {
            uint4 gains[window::VECTORS];
            window::load_gains(entry_gain, gains);
            window::store_row(records, rows[token], x + LATENT, turns + token * (window::ROTARY / 4), gains, eps);
        } else {
            normalise_latent(x, latent_gain, eps, latents + token * LATENT);
        }
    }
}
