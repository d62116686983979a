// From FP8 and FP4 codes to pairs of bf16, which Hopper can't convert to.
//
// Moving a code's bits into the sign, lowest exponent bits and highest mantissa bits of a bf16 gives its value times a
// tiny power of two, subnormals included. The multiplication by the group's scale, which is needed anyway, makes up
// for most of that power. It leaves 2^-HEADROOM, so that large scales fit too; kernels undo that in fp32. All is exact.
#pragma once
#include "basics.cuh"

constexpr int HEADROOM = 32;
constexpr float UNDO_HEADROOM = 4294967296.f;
constexpr int FP8_SHORTFALL = 120, FP4_SHORTFALL = 126;
constexpr u32 FP8_BITS = 0x87f087f0, FP4_BITS = 0x81c081c0;

// The bf16 exponent by which to multiply moved codes whose scale is this E8M0 byte.
DEVICE u32 scale_exponent(u32 e8m0, int shortfall) { return min(e8m0 + (shortfall - HEADROOM), 254u); }

// That factor, in both halves.
DEVICE u32 scale_pair(u32 e8m0, int shortfall) { return scale_exponent(e8m0, shortfall) * 0x00800080; }

// The factors for FP4 codes whose scales are these two E4M3 bytes, one in each half.
DEVICE u32 e4m3_scales(u32 two_bytes) {
    constexpr u32 half_way = (127 + (FP8_SHORTFALL + FP4_SHORTFALL - HEADROOM) / 2) * 0x00800080;
    return mul_bf16x2(mul_bf16x2(permute_bytes(two_bytes, 0, 0x4140) << 4, half_way), half_way);
}

// Four FP8 codes, in order.
DEVICE void decode_fp8(u32 codes, u32 scale, u32& first, u32& second) {
    first = mul_bf16x2(permute_bytes(codes, 0, 0x9180) << 4 & FP8_BITS, scale);
    second = mul_bf16x2(permute_bytes(codes, 0, 0xb3a2) << 4 & FP8_BITS, scale);
}

// Eight FP4 codes, in order.
DEVICE uint4 decode_fp4(u32 codes, u32 scale) {
    const u32 even = codes & 0x0f0f0f0f, odd = codes >> 4 & 0x0f0f0f0f;
    u32 pairs[4];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) {
        // A nibble in each half, then a copy of it at the sign and one at the exponent.
        const u32 nibbles = permute_bytes(even, odd, 0x8480 + i * 0x0101);
        pairs[i] = mul_bf16x2(nibbles * 0x1040 & FP4_BITS, scale);
    }
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

// Weights are arranged once and read for ever, so their eight codes are woven into a word in such a way that four
// pairs come out in nine instructions, not fifteen.
DEVICE u32 rotate_right(u32 x, int bits) { return x >> bits | x << (32 - bits); }

DEVICE void unweave_fp4(u32 word, u32 (&pairs)[4]) {
    pairs[0] = word & FP4_BITS;
    pairs[1] = rotate_right(word, 4) & FP4_BITS;
    pairs[2] = word << 6 & FP4_BITS;
    pairs[3] = (rotate_right(word, 6) & 0x81808180) | (word << 2 & 0x00400040);
}

// The inverse, from bytes of two codes each.
DEVICE u32 weave_fp4(const u32 (&bytes)[4]) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = ((bytes[i] & 15) | (bytes[i] >> 4) << 16) * 0x1040 & FP4_BITS;
    return pairs[0] | rotate_right(pairs[1], 28) | pairs[2] >> 6 | rotate_right(pairs[3] & 0x81808180, 26) |
           (pairs[3] & 0x00400040) >> 2;
}
