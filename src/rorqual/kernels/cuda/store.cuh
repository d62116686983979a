// Normalise, rotate, quantise and write. LANES lanes of one warp share a row.
// Constants: WIDTH, ROTARY (channels), NORMALISE, BITS and GROUP (of the quantiser), LANES.
#pragma once
#include "norm.cuh"
#include "quantise.cuh"
#include "records.cuh"

constexpr int VECTORS = ceil_div(WIDTH / 8, LANES), FIRST_TURNED = (WIDTH - ROTARY) / 8;

DEVICE bool is_turned(int index) { return index >= FIRST_TURNED && index < WIDTH / 8; }

// Each of `turns` has the cosine and sine of two pairs.
DEVICE uint4 rotate(uint4 vector, const float4 (&turns)[2]) {
    float x[8];
    unpack8(vector, x);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        turn(x[4 * i], x[4 * i + 1], turns[i].x, turns[i].y);
        turn(x[4 * i + 2], x[4 * i + 3], turns[i].z, turns[i].w);
    }
    return pack8(x);
}

DEVICE auto quantise(uint4 vector) {
    float x[8];
    unpack8(vector, x);
    if constexpr (BITS == 8) return quantise_q8(x);
    else if constexpr (GROUP == 32) return quantise_q4i(x);
    else return quantise_q4m(x);
}

DEVICE void load_gains(const bf16* gain, uint4 (&gains)[VECTORS]) {
#pragma unroll
    for (int v = 0; v < VECTORS && NORMALISE; ++v) gains[v] = load_vector<WIDTH>(gain, v * LANES + threadIdx.x % LANES);
}

// The whole warp must call it, because of its shuffles. A negative row is not written.
DEVICE void store_row(const Records& records, int row, const bf16* x, const float4* turns,
                      const uint4 (&gains)[VECTORS], float eps) {
    const int lane = threadIdx.x % LANES;
    uint4 vectors[VECTORS];
    float4 angles[VECTORS][2] = {};
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
        const int index = v * LANES + lane;
        vectors[v] = load_vector<WIDTH>(x, index);
        if (is_turned(index)) {
            const float4* mine = turns + 2 * (index - FIRST_TURNED);
            angles[v][0] = mine[0], angles[v][1] = mine[1];
        }
    }
    if constexpr (NORMALISE) {
        const float inverse = inverse_rms<WIDTH>(lane_sum<LANES>(sum_of_squares(vectors)), eps);
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) vectors[v] = normalise(vectors[v], inverse, gains[v]);
    }
    const Record record = find_record(records, max(row, 0));
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) {
        const int index = v * LANES + lane;
        const auto eight = quantise(is_turned(index) ? rotate(vectors[v], angles[v]) : vectors[v]);
        if (row >= 0 && index < WIDTH / 8) {
            ((decltype(eight.codes)*)record.codes)[index] = eight.codes;
            if (index % (GROUP / 8) == 0) record.scales[index / (GROUP / 8)] = eight.scale;
        }
    }
}
