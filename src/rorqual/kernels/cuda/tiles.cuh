// The order of a weight matrix on the GPU. Needs BITS: 4, 8 or 16.
//
// Weights are the A operand of the tensor cores, which mma and wgmma take from registers in the same order, so one
// layout serves one token and thousands. A tile is 16 rows by 128 columns, and tiles follow one another along the rows.
// A tile is PIECES of 512 bytes, 16 for each lane, and then its scales. For each step of 16 columns, lane 4g + t has
// columns 2t, 2t + 1, 2t + 8 and 2t + 9 of rows 2g and 2g + 1, so its results are neighbours in the output.
#include "decode.cuh"

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 128, TILE_STEPS = 8;
constexpr int PIECES = BITS / 2, SCALES_AT = PIECES * 512;
constexpr int TILE_BYTES = SCALES_AT + (BITS == 4 ? 64 : BITS == 8 ? 32 : 0);
constexpr float UNDO_WEIGHT_HEADROOM = BITS == 16 ? 1.f : UNDO_HEADROOM;

// Where a lane's 8 bytes of scales are. FP8: a bf16 factor for each 32 columns. FP4: a word for each 64 columns, with
// the factors' exponents for the two halves of row 2g, and then of row 2g + 1.
DEVICE int scales_offset(int lane) { return SCALES_AT + (BITS == 4 ? lane / 4 * 8 : 0); }

// Starts to copy a tile to shared memory, over a warp.
DEVICE void copy_tile(u32 shared, const u8* tile) {
    const int at = threadIdx.x % 32 * 16;
#pragma unroll
    for (int piece = 0; piece < TILE_BYTES; piece += 512)
        if (piece + at < TILE_BYTES) copy_async(shared + piece + at, tile + piece + at);
}

DEVICE uint2 load_scales(const u8* tile) {
    return BITS == 16 ? make_uint2(0, 0) : *(const uint2*)(tile + scales_offset(threadIdx.x % 32));
}

DEVICE uint4 load_piece(const u8* tile, int step) {
    return ((const uint4*)tile)[step * PIECES / TILE_STEPS * 32 + threadIdx.x % 32];
}

// The A fragment of one step, from the piece that holds it.
DEVICE void decode_step(int step, uint4 piece, uint2 scales, u32 (&a)[4]) {
    const u32 words[4] = {piece.x, piece.y, piece.z, piece.w}, scale = step < 4 ? scales.x : scales.y;
    if constexpr (BITS == 4) {
        const u32 rows = (step % 4 < 2 ? scale << 7 : scale >> 1) & 0x7f807f80;
        unweave_fp4(words[step % 4], a);
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = mul_bf16x2(a[i], i % 2 ? both_high(rows) : both_low(rows));
    } else if constexpr (BITS == 8) {
        const u32 factor = step % 4 < 2 ? both_low(scale) : both_high(scale);
        decode_fp8(words[step % 2 * 2], factor, a[0], a[1]);
        decode_fp8(words[step % 2 * 2 + 1], factor, a[2], a[3]);
    } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = words[i];
    }
}
