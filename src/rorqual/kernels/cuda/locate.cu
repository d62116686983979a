// From chosen columns to rows of the paged cache, a thread to each of `size` = tokens x count. Constants: THREADS.
#include "basics.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
locate(const int* picks, int count, int size, const int* slots, const int* page_table, int table_stride, int per_page,
       const int* pool, int pool_stride, int block, int* rows) {
    take_turn();
    const u32 item = blockIdx.x * THREADS + threadIdx.x;
    if (item >= (u32)size) return;
    const i64 token = item / count, slot = slots[token];
    const int pick = picks[item];
    // Without a pick this follows column 0, so that no branch comes between the loads.
    u32 entry = max(pick, 0);
    if (pool) entry = max(pool[token * pool_stride + entry / block], 0) * block + entry % block;
    const u32 row = (u32)page_table[slot * table_stride + entry / per_page] * per_page + entry % per_page;
    rows[item] = pick < 0 ? -1 : (int)row;
}
