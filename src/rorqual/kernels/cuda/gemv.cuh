// Products for a few tokens, where only the speed of reading the weights counts.
//
// A block takes ROW_WARPS rows of tiles, each shared among K_WARPS warps. A warp keeps DEPTH tiles on their way to its
// own ring of buffers. On Hopper each is one bulk copy, and the first are asked for while the kernel before is still
// running. Elsewhere all lanes copy, and each step is a group of copies, even when there is nothing left to fetch.
// With experts, a block has one pair, whose token is the only column.
//
// Memory would be idle between two kernels. So a kernel lets the next one start when it has LEAD steps left, and while
// it waits for its own inputs it has AHEAD more tiles for each warp brought into L2.
#include "product.cuh"

constexpr int THREADS = 32 * ROW_WARPS * K_WARPS, STEPS = ACROSS / K_WARPS, MATRICES = GATED ? 2 : 1;
constexpr int GROUP_BLOCKS = ceil_div(GROUP_TILES, ROW_WARPS), BLOCKS = GROUPS * GROUP_BLOCKS;  // Of a pair.
constexpr int BUFFER_BYTES = MATRICES * TILE_BYTES, INPUTS_AT = THREADS / 32 * DEPTH * BUFFER_BYTES;
constexpr int CHUNKS = ACROSS * TILE_COLUMNS / 8;
constexpr int INPUT_WORDS = CHUNKS * 4 + 16;  // The padding puts neighbouring tokens on different banks.

// Copies the inputs so that a lane finds its B fragments for 32 columns in 16 consecutive bytes.
DEVICE void stage_inputs(const bf16* x, int stride, int tokens, u32* inputs) {
    // Narrow inputs are all asked for at once, so that several tokens wait no longer than one.
    constexpr int TOGETHER = CHUNKS <= 128 && !ACTIVE ? 8 : 1, LOADS = ceil_div(TOGETHER * CHUNKS, THREADS);
    for (int first = 0; first < tokens; first += TOGETHER) {
        const int items = min(TOGETHER, tokens - first) * CHUNKS;
        uint4 chunks[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const int item = i * THREADS + threadIdx.x, token = first + (TOGETHER > 1 ? item / CHUNKS : 0);
            const int chunk = TOGETHER > 1 ? item % CHUNKS : item;
            const bool wanted = item < items && chunk < COLUMNS / 8;
            chunks[i] = wanted ? ((const uint4*)(x + (i64)token * stride))[chunk] : make_uint4(0, 0, 0, 0);
        }
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            const int item = i * THREADS + threadIdx.x, token = first + (TOGETHER > 1 ? item / CHUNKS : 0);
            const int chunk = TOGETHER > 1 ? item % CHUNKS : item;
            u32* to = inputs + token * INPUT_WORDS + chunk / 4 * 16 + chunk % 4;
            if (item < items) to[0] = chunks[i].x, to[4] = chunks[i].y, to[8] = chunks[i].z, to[12] = chunks[i].w;
        }
    }
}

DEVICE void multiply_tile(const u8* tile, const uint4* b, float (&sums)[2][4]) {
#pragma unroll
    for (int step = 0; step < TILE_STEPS; ++step) {
        const uint4 x = b[step / 2 * 4];
        u32 a[4];
        decode_step(step, load_piece(tile, step), load_scales(tile), a);
        mma(sums[step % 2], a, step % 2 ? x.z : x.x, step % 2 ? x.w : x.y);
    }
}

// `block` counts from this product's first. A down product follows a gated one, so its choices have long been made.
DEVICE void multiply_rows(const Product& p, const int* chosen, int block) {
    if (ACTIVE && GATED) wait_for_inputs();
    __shared__ u64 barriers[THREADS / 32][DEPTH];
    u32* inputs = (u32*)(dynamic_shared() + INPUTS_AT);
    const int lane = threadIdx.x % 32, part = threadIdx.x / 32 % K_WARPS, row = threadIdx.x / 32 / K_WARPS;
    const int group = block % BLOCKS / GROUP_BLOCKS, in_group = block % GROUP_BLOCKS * ROW_WARPS + row;
    const int tile = group * GROUP_TILES + min(in_group, GROUP_TILES - 1);
    const int pair = ACTIVE ? block / BLOCKS : 0, tokens = ACTIVE ? 1 : p.tokens, expert = ACTIVE ? chosen[pair] : 0;
    if (SPARSE && is_absent(expert, p.places)) return wait_for_inputs();

    const int warp = threadIdx.x / 32;
    u8* buffers = dynamic_shared() + warp * DEPTH * BUFFER_BYTES;
    const u8* weights = tile_row(p, expert, tile, HOPPER && lane) + part * STEPS * TILE_BYTES;
    auto fetch = [&](int step) {
        if constexpr (HOPPER) {
            const u32 barrier = shared_address(&barriers[warp][step % DEPTH]);
            if (lane >= MATRICES || step >= STEPS) return;
            barrier_expect(barrier, TILE_BYTES);
            copy_bulk(shared_address(buffers) + step % DEPTH * BUFFER_BYTES + lane * TILE_BYTES,
                      weights + step * TILE_BYTES, TILE_BYTES, barrier);
        } else {
#pragma unroll
            for (int m = 0; m < MATRICES; ++m)
                if (step < STEPS)
                    copy_tile(shared_address(buffers) + step % DEPTH * BUFFER_BYTES + m * TILE_BYTES,
                              weights + m * (p.second - p.first) + step * TILE_BYTES);
            commit_copies();
        }
    };
    if (HOPPER && lane < DEPTH) barrier_init(shared_address(&barriers[warp][lane]), MATRICES), fence_async();
    __syncwarp();
    for (int step = 0; step < DEPTH; ++step) fetch(step);
    if constexpr (HOPPER && AHEAD > 0)
        if (lane < MATRICES) prefetch_l2(weights + DEPTH * TILE_BYTES, AHEAD * TILE_BYTES);

    wait_for_inputs();
    if (LEAD >= STEPS) start_next_kernel();
    const float weight = GATED && ACTIVE ? p.pair_weights[pair] : 1.f;
    stage_inputs(p.x + (i64)input_row(pair) * p.x_stride + group * COLUMNS, p.x_stride, tokens, inputs);
    __syncthreads();

    const uint4* b = (const uint4*)(inputs + min(lane / 4, tokens - 1) * INPUT_WORDS) + part * STEPS * 16 + lane % 4;
    float sums[MATRICES][2][4] = {};  // Two chains each, so that an mma need not wait for the one before.
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step) {
        if constexpr (HOPPER) barrier_wait(shared_address(&barriers[warp][step % DEPTH]), step / DEPTH % 2);
        else wait_for_groups<DEPTH - 1>(), __syncwarp();
#pragma unroll
        for (int m = 0; m < MATRICES; ++m)
            multiply_tile(buffers + step % DEPTH * BUFFER_BYTES + m * TILE_BYTES, b + step * 16, sums[m]);
        __syncwarp();
        fetch(step + DEPTH);
        if (LEAD < STEPS && step == STEPS - 1 - LEAD) start_next_kernel();
    }

    // The warps of a row meet in their own buffers, which are now free.
#pragma unroll
    for (int m = 0; m < MATRICES; ++m) {
        const float(&even)[4] = sums[m][0], (&odd)[4] = sums[m][1];
        ((float4*)buffers)[m * 32 + lane] =
            make_float4(even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]);
    }
    __syncthreads();
    if (part == 0 && in_group < GROUP_TILES) {
        float total[MATRICES][4] = {};
#pragma unroll
        for (int m = 0; m < MATRICES; ++m)
#pragma unroll
            for (int k = 0; k < K_WARPS; ++k) {
                const float4 sum = ((const float4*)(buffers + k * DEPTH * BUFFER_BYTES))[m * 32 + lane];
                total[m][0] += sum.x, total[m][1] += sum.y, total[m][2] += sum.z, total[m][3] += sum.w;
            }
        float y[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
            y[i] = GATED ? weight * swiglu(total[0][i], total[MATRICES - 1][i], p.limit)
                         : total[0][i] * UNDO_WEIGHT_HEADROOM;
#pragma unroll
        for (int i = 0; i < 2; ++i)
            if (const int token = lane % 4 * 2 + i; token < tokens)
                put(p, output_row(pair) + token, tile * TILE_ROWS + lane / 4 * 2, y[i], y[i + 2]);
    }
}
