// A block chooses a token's experts: all its warps score, and the first picks. Constants: EXPERTS, K, THREADS.
#pragma once
#include "basics.cuh"

constexpr int PER_THREAD = ceil_div(EXPERTS, THREADS), PER_LANE = ceil_div(EXPERTS, 32);
constexpr u32 TAKEN = 0;

// Integers in the order of the floats, all above TAKEN. NaNs come first, so a broken token still gets real experts.
DEVICE u32 key_of(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0xffffffffu : bits >> 31 ? 0u - bits : bits | 0x80000000u;
}

DEVICE float score_of(float logit) { return sqrtf(logit > 20.f ? logit : log1pf(expf(logit))); }

// The lowest expert with the warp's best key. Expert e is keys[e / 32] of lane e % 32.
DEVICE int take_best(u32 (&keys)[PER_LANE]) {
    u32 best = TAKEN;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) best = max(best, keys[i]);
    best = __reduce_max_sync(ALL_LANES, best);
    int expert = EXPERTS;
#pragma unroll
    for (int i = PER_LANE - 1; i >= 0; --i) expert = keys[i] == best ? 32 * i + (int)threadIdx.x : expert;
    expert = __reduce_min_sync(ALL_LANES, expert);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) keys[i] = expert == 32 * i + (int)threadIdx.x ? TAKEN : keys[i];
    return expert;
}

struct Router {
    const float* text_bias;
    const float* image_bias;
    const int* is_image;
    int* chosen;
    float* weights;
    float total;
};

struct Biases {
    float text[PER_THREAD], image[PER_THREAD];
};

DEVICE Biases load_biases(const Router& r) {
    Biases biases;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        const int expert = min(i * THREADS + (int)threadIdx.x, EXPERTS - 1);
        biases.text[i] = r.text_bias[expert], biases.image[i] = r.image_bias[expert];
    }
    return biases;
}

DEVICE void route_token(const Router& r, const Biases& biases, const float* logits, i64 token) {
    __shared__ float scores[EXPERTS];
    __shared__ u32 all_keys[EXPERTS];
    __shared__ int picks[K];
    const int thread = threadIdx.x;
    float logit[PER_THREAD];
    const bool in_image = r.is_image[token] != 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) logit[i] = logits[min(i * THREADS + thread, EXPERTS - 1)];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        const int expert = i * THREADS + thread;
        const float score = score_of(logit[i]), bias = in_image ? biases.image[i] : biases.text[i];
        if (expert < EXPERTS) scores[expert] = score, all_keys[expert] = key_of(score + bias);
    }
    __syncthreads();
    if (thread >= 32) return;

    u32 keys[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) keys[i] = 32 * i + thread < EXPERTS ? all_keys[32 * i + thread] : TAKEN;
    float sum = 0.f;
#pragma unroll 8
    for (int rank = 0; rank < K; ++rank) {
        const int expert = take_best(keys);
        sum += scores[expert];
        if (rank % 32 == thread) picks[rank] = expert;
    }
    for (int rank = thread; rank < K; rank += 32) {
        const float score = scores[picks[rank]];
        r.chosen[token * K + rank] = picks[rank];
        r.weights[token * K + rank] = (K > 1 ? score / (sum + 1e-20f) : score) * r.total;
    }
}
