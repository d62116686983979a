// Finding rows in a ring, and moving a step's last rows into it. Constants: THREADS.
#include "basics.cuh"

// A thread to each of the `size` = tokens x count results.
extern "C" __global__ void __launch_bounds__(THREADS)
look_back(const int* positions, const int* slots, const int* befores, const int* floors, int length, int first_fresh,
          int count, int size, int* rows) {
    take_turn();
    const u32 item = blockIdx.x * THREADS + threadIdx.x;
    if (item >= (u32)size) return;
    const int token = item / count, back = count - 1 - item % count;
    const int position = positions[token] - back, slot = slots[token], before = befores[token], floor = floors[token];
    const int row = back <= before ? first_fresh + token - back : slot * length + position % length;
    rows[item] = position < floor ? -1 : row;
}

// A block to a token, which copies its row of `units` in every layer.
template <class Unit>
DEVICE void keep_rows(const int* positions, const int* slots, const int* afters, int length, int first_fresh,
                      Unit* data, int layers, i64 layer_units, int units) {
    constexpr int IN_FLIGHT = 4;
    take_turn();
    const int token = blockIdx.x, position = positions[token], slot = slots[token], after = afters[token];
    if (after >= length || position < 0) return;
    const Unit* from = data + (i64)(first_fresh + token) * units;
    Unit* to = data + (i64)(slot * length + position % length) * units;
    for (int first = threadIdx.x; first < layers * units; first += IN_FLIGHT * THREADS) {
        Unit held[IN_FLIGHT];
        i64 offset[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const u32 item = min(first + i * THREADS, layers * units - 1);
            offset[i] = item / units * layer_units + item % units;
            held[i] = from[offset[i]];
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            if (first + i * THREADS < layers * units) to[offset[i]] = held[i];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
keep_vectors(const int* positions, const int* slots, const int* afters, int length, int first_fresh, uint4* data,
             int layers, i64 layer_units, int units) {
    keep_rows(positions, slots, afters, length, first_fresh, data, layers, layer_units, units);
}

extern "C" __global__ void __launch_bounds__(THREADS)
keep_bytes(const int* positions, const int* slots, const int* afters, int length, int first_fresh, u8* data,
           int layers, i64 layer_units, int units) {
    keep_rows(positions, slots, afters, length, first_fresh, data, layers, layer_units, units);
}
