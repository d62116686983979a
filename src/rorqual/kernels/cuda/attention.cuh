// What the two kernels for sparse attention share. They read packed entries: HEADS heads of WIDTH channels, the last
// ROTARY of them rotated, attend to WINDOW FP8 entries and MAIN FP4 entries a token.
//
// A job is TILE_HEADS heads of a token, and goes through its entries TILE_ENTRIES at a time. With few tokens, SPLITS
// jobs share the entries, and join_splits combines them.
#pragma once
#include "decode.cuh"
#include "pipeline.cuh"
#include "records.cuh"

constexpr int WINDOW_TILES = ceil_div(WINDOW, TILE_ENTRIES), TILES = WINDOW_TILES + ceil_div(MAIN, TILE_ENTRIES);
constexpr int HEAD_TILES = ceil_div(HEADS, TILE_HEADS), PLAIN = WIDTH - ROTARY;
constexpr float VERY_LOW = -1e30f;
constexpr float SLACK = 8.f;  // Shares may reach 2^8 before a head's peak moves, so that its sums are seldom rescaled.

struct Arguments {
    const bf16* queries;
    const float2* turns;
    const float* sink;
    const int* window_rows;
    const int* main_rows;
    bf16* out;          // [tokens, SPLITS, HEADS, WIDTH]
    float* log_totals;  // [tokens, SPLITS, HEADS], if there are splits.
    Records window;
    Records main;
    int tokens;
    float scale;
};

struct Job {
    int token, head, split, first_tile, last_tile;
};

DEVICE Job find_job(int index) {
    const int split = index % SPLITS, whole = index / SPLITS;
    return {whole / HEAD_TILES, whole % HEAD_TILES * TILE_HEADS, split, split * TILES / SPLITS,
            (split + 1) * TILES / SPLITS};
}

// The j-th eight channels of 16 bytes of an entry's codes.
template <bool FP4> DEVICE uint4 decode_chunk(const u32 (&words)[4], u32 scale, int j) {
    uint4 chunk;
    if constexpr (FP4) chunk = decode_fp4(words[j], j < 2 ? both_low(scale) : both_high(scale));
    else decode_fp8(words[2 * j], scale, chunk.x, chunk.y), decode_fp8(words[2 * j + 1], scale, chunk.z, chunk.w);
    return chunk;
}

// The cosine and sine for the pair that starts at this channel.
DEVICE float2 find_turn(const Arguments& a, int token, int channel) {
    return a.turns[(i64)token * (ROTARY / 2) + (channel - PLAIN) / 2];
}

// Takes in a tile's logits for a thread's two heads. `present` has a bit for each entry. `shares` are A fragments, and
// `keep` is the factor for all earlier sums.
template <class Bits>
DEVICE void advance_softmax(float (&logits)[TILE_ENTRIES / 2], Bits present, float scale, float (&peak)[2],
                            float (&total)[2], float (&keep)[2], u32 (&shares)[TILE_ENTRIES / 16][4]) {
    if (~present) {
        const Bits mine = present >> threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < TILE_ENTRIES / 2; ++i)
            logits[i] = mine >> (i / 4 * 8 + i % 2) & 1 ? logits[i] : -infinity();
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        float best = VERY_LOW, sum = 0.f;
#pragma unroll
        for (int j = 0; j < TILE_ENTRIES / 8; ++j)
            best = fmaxf(best, fmaxf(logits[4 * j + 2 * h], logits[4 * j + 2 * h + 1]));
        best = lane_max<4>(best) * scale;
        if (best <= peak[h] + SLACK) best = peak[h];
#pragma unroll
        for (int j = 0; j < TILE_ENTRIES / 8; ++j) {
            const float u = fast_exp2(logits[4 * j + 2 * h] * scale - best),
                        v = fast_exp2(logits[4 * j + 2 * h + 1] * scale - best);
            sum += u + v;
            shares[j / 2][j % 2 * 2 + h] = pack_bf16(u, v);
        }
        keep[h] = fast_exp2(peak[h] - best), peak[h] = best, total[h] = total[h] * keep[h] + sum;
    }
}

// Weighs each split's result by its share of the softmax. A thread has the same 8 channels of JOINED heads. Few splits
// mean many tokens, whose threads would otherwise leave no room for the next product to begin.
constexpr int JOINS = ceil_div(HEADS, JOINED);

extern "C" __global__ void join_splits(const Arguments a, bf16* out) {
    make_way();
    wait_for_inputs();
    const int index = blockIdx.x * blockDim.x + threadIdx.x, channel = index % (WIDTH / 8) * 8;
    const int first = index / (WIDTH / 8) % JOINS * JOINED, token = index / (WIDTH / 8) / JOINS;
    if (token >= a.tokens) return;
    float logs[JOINED][SPLITS];
    uint4 parts[JOINED][SPLITS];
    float2 turns[4];
#pragma unroll
    for (int k = 0; k < 4; ++k)
        turns[k] = channel >= PLAIN ? find_turn(a, token, channel + 2 * k) : make_float2(1.f, 0.f);
#pragma unroll
    for (int h = 0; h < JOINED; ++h)
#pragma unroll
        for (int split = 0; split < SPLITS; ++split) {
            const i64 row = ((i64)token * SPLITS + split) * HEADS + min(first + h, HEADS - 1);
            parts[h][split] = *(const uint4*)(a.out + row * WIDTH + channel), logs[h][split] = a.log_totals[row];
        }
#pragma unroll
    for (int h = 0; h < JOINED; ++h) {
        float peak = VERY_LOW, total = 0.f, sums[8] = {};
#pragma unroll
        for (int split = 0; split < SPLITS; ++split) peak = fmaxf(peak, logs[h][split]);
#pragma unroll
        for (int split = 0; split < SPLITS; ++split) {
            float part[8];
            unpack8(parts[h][split], part);
            const float share = fast_exp2(logs[h][split] - peak);
            total += share;
#pragma unroll
            for (int k = 0; k < 8; ++k) sums[k] += share * part[k];
        }
#pragma unroll
        for (int k = 0; k < 8; ++k) sums[k] = __fdividef(sums[k], total);
#pragma unroll
        for (int k = 0; k < 4; ++k) turn(sums[2 * k], sums[2 * k + 1], turns[k].x, -turns[k].y);
        if (HEADS % JOINED == 0 || first + h < HEADS)
            store8(out + ((i64)token * HEADS + first + h) * WIDTH + channel, sums);
    }
}
