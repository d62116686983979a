// The steps of RMS normalisation, for the kernels that hold a row in their registers.
#pragma once
#include "basics.cuh"

// Vector `index` of a row of WIDTH channels, or zeros beyond its end.
template <int WIDTH> DEVICE uint4 load_vector(const bf16* row, int index) {
    return index < WIDTH / 8 ? ((const uint4*)row)[index] : make_uint4(0, 0, 0, 0);
}

template <int N> DEVICE float sum_of_squares(const uint4 (&vectors)[N]) {
    float sum = 0.f;
#pragma unroll
    for (int v = 0; v < N; ++v) {
        float x[8];
        unpack8(vectors[v], x);
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += x[i] * x[i];
    }
    return sum;
}

// Every step is rounded correctly, as on a CPU; rsqrtf is not.
template <int WIDTH> DEVICE float inverse_rms(float squares, float eps) {
    return __frcp_rn(__fsqrt_rn(__fdiv_rn(squares, (float)WIDTH) + eps));
}

DEVICE uint4 normalise(uint4 vector, float inverse, uint4 gains) {
    float x[8], gain[8];
    unpack8(vector, x);
    unpack8(gains, gain);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = x[i] * inverse * gain[i];
    return pack8(x);
}
