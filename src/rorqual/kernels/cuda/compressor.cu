// The gated average of each group. A thread has four channels of one token. Constants: WIDTH, RATIO, THREADS.
#include "basics.cuh"

// Four channels of a row, or zeros for row -1. The load is unconditional, so that all of a group's are issued together.
DEVICE void load_member(const float* channels, int row, float (&x)[4]) {
    const float4 four = *(const float4*)(channels + (i64)max(row, 0) * (2 * WIDTH));
    x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = row < 0 ? 0.f : x[i];
}

extern "C" __global__ void __launch_bounds__(THREADS)
pool_groups(const float* projections, const int* members, int tokens, bf16* out) {
    take_turn();
    const i64 item = (i64)blockIdx.x * THREADS + threadIdx.x, token = item / (WIDTH / 4);
    if (token >= tokens) return;
    const float* channels = projections + item % (WIDTH / 4) * 4;
    const int* group = members + token * RATIO;

    float peak[4] = {-infinity(), -infinity(), -infinity(), -infinity()}, total[4] = {}, sum[4] = {};
#pragma unroll 4
    for (int member = 0; member < RATIO; ++member) {
        float gate[4];
        load_member(channels + WIDTH, group[member], gate);
#pragma unroll
        for (int i = 0; i < 4; ++i) peak[i] = fmaxf(peak[i], gate[i]);
    }
#pragma unroll 4
    for (int member = 0; member < RATIO; ++member) {
        float value[4], gate[4];
        load_member(channels, group[member], value);
        load_member(channels + WIDTH, group[member], gate);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float share = expf(gate[i] - peak[i]);
            total[i] += share, sum[i] += share * value[i];
        }
    }
    ((uint2*)out)[item] =
        make_uint2(pack_bf16(sum[0] / total[0], sum[1] / total[1]), pack_bf16(sum[2] / total[2], sum[3] / total[3]));
}
