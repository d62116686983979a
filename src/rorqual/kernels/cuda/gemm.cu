// Products for many tokens, on wgmma.
//
// A block takes the jobs of gemm.cuh in turn. Two warps copy tiles into a ring of STAGES buffers and two gather the
// inputs beside them. Two warpgroups decode the tiles in registers and multiply; while one decodes, the other has the
// tensor cores. If STAGGERED, the second starts a step late, so that it also has them while the first stores results.
#include "gemm.cuh"

constexpr int GATHERERS = 64, COPIERS = 2, BARRIERS_AT = WEIGHTS_AT + STAGES * WEIGHT_BYTES;
constexpr int TILE_WGMMAS = QUANTISED ? TILE_GROUPS : TILE_STEPS;
// A burst of wgmmas still reads its fragments while the next one's are decoded. So a step needs at least two bursts, or
// both would be the same registers.
constexpr int BURST = 2;
static_assert(REACH * TILE_WGMMAS >= 2 * BURST);
using Ring = Pipeline<STAGES>;

// A block's next job. Multiprocessors get unequal shares of the memory's speed, so if CLAIMS it is the first that
// nobody has yet. One thread claims it as the last one's copies end, and tells all warps.
struct Turns {
    Pipeline<2> ring;
    int* claimed;
    u32* counter;  // Each job leads to one claim, so it ends at zero.
    int jobs, own = 0;

    DEVICE bool is_claimer() const { return CLAIMS && threadIdx.x == WARPS * 32 + GATHERERS; }

    DEVICE void claim() {
        if (is_claimer()) own = atomicInc(counter, jobs - 1);
    }

    DEVICE int after(int index) {
        if (!CLAIMS) return index + gridDim.x;
        if (is_claimer()) ring.wait_until_emptied(), claimed[ring.stage] = own, barrier_arrive(ring.filled());
        __syncwarp();
        ring.wait_until_filled();
        index = gridDim.x + claimed[ring.stage];
        __syncwarp();
        if (threadIdx.x % 32 == 0) barrier_arrive(ring.emptied());
        ring.advance();
        return __shfl_sync(ALL_LANES, index, 0);
    }
};

DEVICE void copy_weights(const Job& job, const Product& p, u32 shared, Ring& ring, Turns& turns) {
    constexpr int SHARE = WARPS * TILES / COPIERS;
    const int lane = threadIdx.x % 32, run = threadIdx.x / 32 % COPIERS * SHARE + lane;
    const int tile = job.group * GROUP_TILES + min(job.tile + (GATED ? run / 2 : run), GROUP_TILES - 1);
    const u8* from = tile_row(p, job.expert, tile, run % 2);
    for (int step = job.first_step; step < job.last_step; ++step, ring.advance()) {
        if (step == job.last_step - 1) turns.claim();
        ring.wait_until_emptied();
        if (lane == 0) barrier_expect(ring.filled(), SHARE * RUN_BYTES);
        __syncwarp();
        const u32 to = shared + WEIGHTS_AT + ring.stage * WEIGHT_BYTES + run * RUN_BYTES;
        if (lane < SHARE) copy_bulk<ONCE>(to, from + step * RUN_BYTES, RUN_BYTES, ring.filled());
    }
}

DEVICE void gather_inputs(const Job& job, const Product& p, const Plan& plan, u32 shared, Ring& ring) {
    const int chunk = threadIdx.x % 8, column = threadIdx.x % GATHERERS / 8;
    const uint4* x = (const uint4*)p.x + job.group * (COLUMNS / CHUNK_COLUMNS) + job.first_step * STEP_CHUNKS + chunk;
    u32 offsets[TOKENS / 8];  // In chunks, which reaches 64 GiB.
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i)
        offsets[i] = (u32)input_row(find_pair(job, column + 8 * i, plan)) * (p.x_stride / CHUNK_COLUMNS);
    for (int step = job.first_step; step < job.last_step; ++step, ring.advance()) {
        ring.wait_until_emptied();
        const u32 to = shared + ring.stage * INPUT_BYTES + swizzled<TOKENS>(column, chunk);
#pragma unroll
        for (int i = 0; i < TOKENS / 8; ++i) {
            if (8 * i >= job.length) break;
            const uint4* from = x + offsets[i];
#pragma unroll
            for (int at = 0; at < STEP_CHUNKS; at += 8) {
                const bool inside =
                    COLUMNS % TILE_COLUMNS == 0 || step * STEP_CHUNKS + at + chunk < COLUMNS / CHUNK_COLUMNS;
                copy_async(to + swizzled<TOKENS>(8 * i, at), inside ? from + at : (const uint4*)p.x, inside);
            }
            offsets[i] += STEP_CHUNKS;
        }
        copies_arrive(ring.filled());
    }
}

// The fragments for wgmma number `index` of a step. `scales` and `piece` are kept from one to the next.
DEVICE void decode(const u8* run, int lane, int index, uint2& scales, uint4& piece, u32 (&a)[4]) {
    const u8* tile = run + index / TILE_WGMMAS * TILE_BYTES;
    const int step = index % TILE_WGMMAS * (TILE_STEPS / TILE_WGMMAS);
    if (step == 0) scales = load_scales(tile, lane, QUANTISED);
    if (step * PIECES % TILE_STEPS == 0) piece = load_piece(tile, lane, step);
    if constexpr (QUANTISED) decode_group(step / 2, piece, scales, a);
    else decode_step(step, piece, scales, a);
    pin(a);
}

DEVICE void multiply(const Job& job, u8* shared, Ring& ring, bool leads, float (&sums)[TILES][SUMS],
                     float (&factors)[TILES]) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 used = 0;  // The barrier of the buffer that wgmmas may still be reading.
    uint2 scales[TILES];
    for (int step = job.first_step; step < job.last_step; ++step, ring.advance()) {
        ring.wait_until_filled();
        const u8* runs = shared + WEIGHTS_AT + ring.stage * WEIGHT_BYTES + warp * TILES * RUN_BYTES;
        const u64 inputs = matrix_descriptor(shared_address(shared) + ring.stage * INPUT_BYTES);
        uint4 pieces[TILES];
#pragma unroll
        for (int first = 0; first < REACH * TILE_WGMMAS; first += BURST) {
            u32 a[BURST][TILES][4];
#pragma unroll
            for (int s = first; s < first + BURST; ++s)
#pragma unroll
                for (int t = 0; t < TILES; ++t)
                    decode(runs + own_tile(t) * RUN_BYTES, own_lane(t), s, scales[t], pieces[t], a[s - first][t]);
            wgmma_fence();
#pragma unroll
            for (int s = first; s < first + BURST; ++s)
#pragma unroll
                for (int t = 0; t < TILES; ++t) {
                    constexpr Fp8 TYPES = BITS == 4 ? Fp8::E5M2_E4M3 : Fp8::E4M3;
                    const u64 b = inputs + descriptor_step<TOKENS>(s);
                    const bool adds = s > 0 || step > job.first_step;
                    if constexpr (QUANTISED) wgmma_fp8<TOKENS, TYPES>(sums[t], a[s - first][t], b, adds);
                    else wgmma<TOKENS>(sums[t], a[s - first][t], b, adds);
                }
            wgmma_commit();
            wgmma_wait<1>();
            if (first == 0 && step > job.first_step && lane == 0) barrier_arrive(used);
        }
        used = ring.emptied();
        if (STAGGERED && leads && step == job.first_step) arrive_threads(1, WARPS * 32);
    }
    wgmma_wait<0>();
    if (lane == 0) barrier_arrive(used);
#pragma unroll
    for (int t = 0; t < TILES; ++t) pin(sums[t]), factors[t] = QUANTISED ? fp8_factor(scales[t]) : UNDO_WEIGHT_HEADROOM;
}

extern "C" __global__ void __launch_bounds__(384, RESIDENT)
    gemm(const Product p, const Plan plan, float4* partials, u32* tickets) {
    u8* shared = dynamic_shared();
    Ring ring{shared_address(shared) + BARRIERS_AT};
    const Pipeline<2> claims{ring.barriers + STAGES * 16};
    if (threadIdx.x == 0) ring.init(GATHERERS + COPIERS, WARPS), claims.init(1, 384 / 32), fence_async();
    __syncthreads();
    await_choices(plan);
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    const int batches = ACTIVE ? plan.batches[0].x : ceil_div(p.tokens, TOKENS), jobs = batches * ROW_BLOCKS * SPLITS;
    Turns turns{claims, (int*)(shared + BARRIERS_AT + (STAGES + 2) * 16), tickets + GATED, jobs};

    if (warp >= WARPS) {
        shrink_registers<RESIDENT == 1 ? 56 : 48>();
        const bool gathers = warp < WARPS + GATHERERS / 32;
        if (gathers && !plan.is_early()) begin_product();  // Weights need not wait.
        for (int index = blockIdx.x; index < jobs; index = turns.after(index)) {
            const Job job = find_job(index, batches, p, plan);
            if (gathers) gather_inputs(job, p, plan, shared_address(shared), ring);
            else copy_weights(job, p, shared_address(shared), ring, turns);
        }
        wait_for_copies();
    } else {
        grow_registers<RESIDENT == 1 ? 224 : 96>();
        if (!plan.is_early()) begin_product();
        float sums[TILES][SUMS] = {}, factors[TILES];
        if (STAGGERED && warp >= WARPS / 2 && blockIdx.x < jobs) sync_threads(1, WARPS * 32);
        for (int index = blockIdx.x; index < jobs; index = turns.after(index)) {
            const Job job = find_job(index, batches, p, plan);
            const Outputs outputs = find_outputs(job, p, plan);
            multiply(job, shared, ring, warp < WARPS / 2 && index == blockIdx.x, sums, factors);
            if (plan.is_early() && index == blockIdx.x) begin_product();
            if (SPLITS == 1 || join_splits(index, sums, partials, tickets))
                store_results(job, p, sums, factors, outputs);
        }
        if (plan.is_early() && blockIdx.x >= jobs) begin_product();
        end_product();
    }
}
