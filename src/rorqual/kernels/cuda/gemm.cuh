// What the two kernels for products with many tokens share: how the work is divided, and how it ends.
//
// A job is TOKENS columns by 8 * TILES rows of tiles, TILES for each warp. If there are too few jobs to fill the GPU,
// SPLITS jobs share each row, and the last to finish adds up their sums in a fixed order. A step of a job is REACH
// tiles along each row. With ALONGSIDE, nothing here depends on the kernel just before, so both run at once.
#pragma once
#include "pipeline.cuh"
#include "product.cuh"

constexpr int WARPS = 8;
constexpr int WARP_TILES = GATED ? 1 : TILES;  // Of the output.
constexpr int GROUP_BLOCKS = ceil_div(GROUP_TILES, WARPS * WARP_TILES), ROW_BLOCKS = GROUPS * GROUP_BLOCKS;
constexpr int STEPS = ACROSS / REACH, CHUNK_COLUMNS = QUANTISED ? 16 : 8;  // A chunk of x is 16 bytes.
constexpr int STEP_CHUNKS = REACH * TILE_COLUMNS / CHUNK_COLUMNS, RUN_BYTES = REACH * TILE_BYTES;
constexpr int INPUT_BYTES = TOKENS * STEP_CHUNKS * 16, WEIGHT_BYTES = WARPS * TILES * RUN_BYTES;
constexpr int WEIGHTS_AT = STAGES * INPUT_BYTES;
constexpr int SUMS = TOKENS / 2;
constexpr int BAND = 8;  // Batches that go down the rows together, so that both operands are found in L2.

DEVICE void begin_product() {
    if (!ALONGSIDE) wait_for_inputs();
    start_next_kernel();
}

// The next kernel waits only for this one, which therefore must not end before its neighbour has.
DEVICE void end_product() {
    if (ALONGSIDE && blockIdx.x == gridDim.x - 1) wait_for_inputs();
}

// What sort_pairs made: the pairs in the order of their experts, cut into batches.
struct Plan {
    const int* pairs;
    const int4* batches;  // The first has the count of the others, which have their expert, start and length.
    // If not null, it shows when they are there. The kernel just before is then the shared expert's, which need not
    // have ended until this one stores results or lets the next start.
    const volatile int* ready;

    DEVICE bool is_early() const { return HOPPER && ACTIVE && GATED && ready; }
};

// Before what was made of the choices of experts is read. A down product follows a gated one, which has waited.
DEVICE void await_choices(const Plan& plan) {
    if (plan.is_early()) {
        if (threadIdx.x == 0) {
            while (!*plan.ready) {}
            __threadfence();
        }
        __syncthreads();
    } else if (ACTIVE && GATED) {
        wait_for_inputs();
    }
}

struct Job {
    int expert, start, length;  // Its columns.
    int group, tile;            // Its first row of tiles, within the group.
    int split, first_step, last_step;
};

DEVICE Job find_job(int index, int batches, const Product& p, const Plan& plan) {
    const int split = index % SPLITS, whole = index / SPLITS;
    const int band = whole / (BAND * ROW_BLOCKS) * BAND, in_band = whole % (BAND * ROW_BLOCKS);
    const int breadth = min(BAND, batches - band), batch = band + in_band % breadth, block = in_band / breadth;
    const int4 columns =
        ACTIVE ? plan.batches[1 + batch] : make_int4(0, batch * TOKENS, min(TOKENS, p.tokens - batch * TOKENS), 0);
    return {columns.x, columns.y, columns.z, block / GROUP_BLOCKS, block % GROUP_BLOCKS * WARPS * WARP_TILES,
            split, split * STEPS / SPLITS, (split + 1) * STEPS / SPLITS};
}

// Columns beyond a job's length repeat its last one, and are not stored.
DEVICE int find_pair(const Job& job, int column, const Plan& plan) {
    const int at = job.start + min(column, job.length - 1);
    return ACTIVE ? plan.pairs[at] : at;
}

// Whether this warp is the last of those that share its rows. If so, it now has their total.
DEVICE bool join_splits(int index, float (&sums)[TILES][SUMS], float4* partials, u32* tickets) {
    constexpr int VECTORS = TILES * SUMS / 4;
    const int lane = threadIdx.x % 32, place = index / SPLITS * WARPS + threadIdx.x / 32;
    partials += (i64)place * SPLITS * VECTORS * 32 + lane;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
        const float* sum = sums[i * 4 / SUMS] + i * 4 % SUMS;
        __stcg(partials + (index % SPLITS * VECTORS + i) * 32, make_float4(sum[0], sum[1], sum[2], sum[3]));
    }
    __threadfence();
    __syncwarp();
    if (!__any_sync(ALL_LANES, lane == 0 && atomicInc(tickets + place, SPLITS - 1) == SPLITS - 1)) return false;
    __threadfence();
    constexpr int TOGETHER = HOPPER || VECTORS < 16 ? SPLITS : 1;  // All at once can take too many registers.
#pragma unroll 1
    for (int first = 0; first < SPLITS; first += TOGETHER)
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            float* sum = sums[i * 4 / SUMS] + i * 4 % SUMS;
#pragma unroll
            for (int split = first; split < first + TOGETHER; ++split) {
                const float4 part = __ldcg(partials + (split * VECTORS + i) * 32);
                if (split == 0) sum[0] = part.x, sum[1] = part.y, sum[2] = part.z, sum[3] = part.w;
                else sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
            }
        }
    return true;
}

// Where a lane finds its weights for its warp's product number t. Two plain tiles trade rows, so that each lane has
// four neighbouring results. Odd lanes take them in the other order, which keeps neighbours on different banks.
constexpr bool TRADED = WARP_TILES == 2;
DEVICE int own_tile(int t) { return TRADED ? threadIdx.x % 32 / 16 : t; }
DEVICE int own_lane(int t) {
    const int lane = threadIdx.x % 32, g = lane / 4;
    return TRADED ? (2 * g % 8 + (t ^ g % 2)) * 4 + lane % 4 : lane;
}

// Each lane knows this much of every 32nd column.
constexpr int KNOWN = ceil_div(TOKENS, 32);
struct Outputs {
    int rows[KNOWN];
    float weights[KNOWN], scales[KNOWN];
};

DEVICE Outputs find_outputs(const Job& job, const Product& p, const Plan& plan) {
    Outputs outputs = {};
#pragma unroll
    for (int i = 0; i < KNOWN; ++i) {
        const int pair = find_pair(job, i * 32 + threadIdx.x % 32, plan);
        if (ACTIVE) outputs.rows[i] = output_row(pair);
        if (ACTIVE && GATED) outputs.weights[i] = p.pair_weights[pair];
        if (QUANTISED) outputs.scales[i] = p.x_scales[input_row(pair)];
    }
    return outputs;
}

// `factors` are what the weights' decoding has left to do.
DEVICE void store_results(const Job& job, const Product& p, const float (&sums)[TILES][SUMS],
                          const float (&factors)[TILES], const Outputs& outputs) {
    const int lane = threadIdx.x % 32, tile = job.tile + threadIdx.x / 32 * WARP_TILES;
    const int channel = (job.group * GROUP_TILES + tile) * TILE_ROWS + lane / 4 * 2 * WARP_TILES;
#pragma unroll
    for (int i = 0; i < TOKENS / 4; ++i) {
        const int column = i / 2 * 8 + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
        const int row = ACTIVE ? __shfl_sync(ALL_LANES, outputs.rows[i / 8], column % 32) : job.start + column;
        const float weight = GATED && ACTIVE ? __shfl_sync(ALL_LANES, outputs.weights[i / 8], column % 32) : 1.f;
        const float scale = QUANTISED ? __shfl_sync(ALL_LANES, outputs.scales[i / 8], column % 32) : 1.f;
        float y[2 * TILES];
#pragma unroll
        for (int j = 0; j < 2 * TILES; ++j) y[j] = sums[j / 2][at + j % 2 * 2] * (factors[j / 2] * scale);
#pragma unroll
        for (int j = 0; j < 2 && GATED; ++j) y[j] = weight * swiglu(y[j], y[2 * TILES - 2 + j], p.limit);
        pin(y);  // Out of the branch, neighbouring columns' arithmetic overlaps.
        if (column >= job.length || tile + own_tile(0) >= GROUP_TILES) continue;
        if constexpr (TRADED) {
            const float4 even = make_float4(y[0], y[1], y[2 * TILES - 2], y[2 * TILES - 1]);
            put(p, row, channel, lane & 4 ? make_float4(even.z, even.w, even.x, even.y) : even);
        } else {
            put(p, row, channel, y[0], y[1]);
        }
    }
}
