// Rearranges matrices from the checkpoint's order into tiles. blockIdx.y is the matrix, and a warp makes one tile.
#include "tiles.cuh"

struct Layout {
    struct {
        i64 weight, scale, tiles, rows, columns;  // The first three are distances from the kernel's pointers.
    } matrices[3];
};

extern "C" __global__ void tile(const u8* weight, const u8* scale, u8* tiles, const Layout layout) {
    wait_for_inputs();  // The next kernel may not start early, since a product reads its weights without waiting.
    const auto own = blockIdx.y == 0 ? layout.matrices[0] : blockIdx.y == 1 ? layout.matrices[1] : layout.matrices[2];
    const int rows = own.rows, columns = own.columns, lane = threadIdx.x % 32;
    const int across = ceil_div(columns, TILE_COLUMNS), groups = ceil_div(columns, 32);
    const int index = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, column = index % across;
    const int top = index / across * TILE_ROWS, row = top + lane / 4 * 2;
    if (top >= rows) return;
    weight += own.weight, scale += own.scale;

    // The bits of the two neighbours that make register i of a fragment.
    auto pair = [&](int left, int step, int i) -> u32 {
        const int r = row + i % 2, c = left + step * 16 + i / 2 * 8 + lane % 4 * 2;
        if (r >= rows || c >= columns) return 0;
        const u8* at = weight + ((i64)r * columns + c) * BITS / 8;
        return BITS == 4 ? *at : BITS == 8 ? *(const u16*)at : *(const u32*)at;
    };
    auto exponent = [&](int r, int group) -> u32 {
        if (r >= rows || group >= groups) return 0;
        return BITS == 4 ? scale_exponent(scale[(i64)r * groups + group], FP4_SHORTFALL)
                         : scale_exponent(scale[r / 32 * groups + group], FP8_SHORTFALL);
    };

    u8* out = tiles + own.tiles + (i64)index * TILE_BYTES;
    u32 words[PIECES * 4];
#pragma unroll
    for (int step = 0; step < TILE_STEPS; ++step) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = pair(column * TILE_COLUMNS, step, i);
        if constexpr (BITS == 4) words[step] = weave_fp4(pairs);
#pragma unroll
        for (int i = 0; i < BITS / 4; ++i) {
            if constexpr (BITS == 8) words[2 * step + i] = pairs[2 * i] | pairs[2 * i + 1] << 16;
            if constexpr (BITS == 16) words[4 * step + i] = pairs[i];
        }
    }
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
        ((uint4*)out)[i * 32 + lane] =
            make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);

    const int group = column * 4 + lane % 2 * 2;
    if (BITS == 4 && lane % 4 < 2)
        ((u32*)(out + scales_offset(lane)))[lane % 2] = exponent(row, group) | exponent(row, group + 1) << 8 |
                                                        exponent(row + 1, group) << 16 |
                                                        exponent(row + 1, group + 1) << 24;
    if (BITS == 8 && lane < 8)
        ((u32*)(out + SCALES_AT))[lane] = exponent(top, group) << 7 | exponent(top, group + 1) << 23;
}
