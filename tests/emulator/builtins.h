// The part of CUDA C++ that NVRTC supplies without a header.
#pragma once
#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Fibers share one real thread, so its thread-local segment is exactly the kernel's static shared memory.
#define __shared__ thread_local
#define threadIdx (static_cast<const uint3&>(emulator::thread_index))
#define blockIdx (static_cast<const uint3&>(emulator::block_index))
#define blockDim (static_cast<const uint3&>(emulator::block_size))
#define gridDim (static_cast<const uint3&>(emulator::grid_size))

typedef decltype(sizeof(0)) size_t;
constexpr int warpSize = 32;

#define EMULATOR_VECTORS(name, T) \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTORS(uint, u32) EMULATOR_VECTORS(int, int) EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(ushort, u16) EMULATOR_VECTORS(uchar, u8)

extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), sqrtf(float), tanhf(float);
float sinf(float), cosf(float), erff(float), fabsf(float), floorf(float), ceilf(float), rintf(float), truncf(float);
float roundf(float), powf(float, float), copysignf(float, float), fmaf(float, float, float), ldexpf(float, int);
float frexpf(float, int*), fmodf(float, float);
double sin(double), cos(double), exp(double), log(double), sqrt(double), floor(double), rint(double), fabs(double);
void sincosf(float, float*, float*), sincos(double, double*, double*);
void* memcpy(void*, const void*, size_t);
int printf(const char*, ...), abs(int);
}
// These drop a NaN in either place, signalling or not, as the GPU does.
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline bool isnan(float x) { return x != x; }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * (0 / b) : a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return 1 / sqrt(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : (int)fmaxf(x, -0x1p31f); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }
inline u32 __float_as_uint(float x) { return emulator::bit_cast<u32>(x); }
inline int __float_as_int(float x) { return emulator::bit_cast<int>(x); }
inline float __uint_as_float(u32 x) { return emulator::bit_cast<float>(x); }
inline float __int_as_float(int x) { return emulator::bit_cast<float>(x); }

template <class A, class B> inline auto min(A a, B b) { return a < b || b != b ? +a : +b; }
template <class A, class B> inline auto max(A a, B b) { return a > b || b != b ? +a : +b; }
inline int __popc(u32 x) { return __builtin_popcount(x); }
inline int __popcll(u64 x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(i64 x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(i64 x) { return x ? __builtin_clzll(x) : 64; }
inline u32 __umulhi(u32 a, u32 b) { return (u64)a * b >> 32; }
inline u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
inline u32 __funnelshift_l(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) << shift % 32 >> 32; }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }

template <class T> inline T __ldg(const T* from) { return *from; }
template <class T> inline T __ldcg(const T* from) { return *from; }
template <class T> inline T __ldcv(const T* from) { return *from; }
template <class T> inline T __ldcs(const T* from) { return *from; }
template <class T, class V> inline void __stcg(T* to, V value) { *to = value; }
template <class T, class V> inline void __stcs(T* to, V value) { *to = value; }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __trap() { emulator::fail("the kernel trapped"); }

#define EMULATOR_ATOMIC(name, result) \
    template <class T, class V> inline T name(T* at, V given) { \
        T old = *at, value = given; \
        *at = result; \
        return old; \
    }
EMULATOR_ATOMIC(atomicAdd, old + value) EMULATOR_ATOMIC(atomicSub, old - value) EMULATOR_ATOMIC(atomicExch, value)
EMULATOR_ATOMIC(atomicMax, max(old, value)) EMULATOR_ATOMIC(atomicMin, min(old, value))
EMULATOR_ATOMIC(atomicOr, old | value) EMULATOR_ATOMIC(atomicAnd, old & value)
EMULATOR_ATOMIC(atomicInc, old >= value ? 0 : old + 1)

namespace emulator {

template <class T> inline const u64* share(const char* operation, u32 mask, T value) {
    u64 bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    return exchange(operation, mask, bits);
}

// A lane that has exited gives NaN bytes.
template <class T> inline T shuffle(u32 mask, T value, int source) {
    const u64* values = share("a shuffle", mask, value);
    u64 bits = live_lanes() >> source & 1 ? values[source] : ~0ull;
    return read_argument<T>(&bits);
}

// Folds `step(result, value, lane)` over the live lanes.
template <class R, class T, class Step> inline R fold(const char* operation, u32 mask, T value, R result, Step step) {
    const u64* values = share(operation, mask, value);
    for (u32 lanes = live_lanes(); lanes; lanes &= lanes - 1)
        result = step(result, read_argument<T>(values + __builtin_ctz(lanes)), __builtin_ctz(lanes));
    return result;
}

}  // namespace emulator

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(u32 mask = ~0u) { emulator::exchange("__syncwarp", mask, 0); }
template <class T> inline auto __shfl_sync(u32 mask, T value, int source, int width = 32) {
    return emulator::shuffle(mask, +value, (emulator::lane() & -width) | (source & (width - 1)));
}
template <class T> inline auto __shfl_xor_sync(u32 mask, T value, int flip, int width = 32) {
    int lane = emulator::lane(), source = lane ^ (flip & 31);
    return emulator::shuffle(mask, +value, source / width > lane / width ? lane : source);
}
template <class T> inline auto __shfl_up_sync(u32 mask, T value, u32 delta, int width = 32) {
    u32 lane = emulator::lane();
    return emulator::shuffle(mask, +value, lane % width >= delta ? lane - delta : lane);
}
template <class T> inline auto __shfl_down_sync(u32 mask, T value, u32 delta, int width = 32) {
    u32 lane = emulator::lane();
    return emulator::shuffle(mask, +value, lane % width + delta < (u32)width ? lane + delta : lane);
}
inline u32 __ballot_sync(u32 mask, int vote) {
    return emulator::fold("a vote", mask, vote, 0u, [](u32 all, int v, int lane) { return all | u32(v != 0) << lane; });
}
inline int __any_sync(u32 mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(u32 mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <class T> inline u32 __match_any_sync(u32 mask, T value) {
    auto step = [=](u32 all, T v, int lane) { return all | u32(v == value) << lane; };
    return emulator::fold("a match", mask, value, 0u, step);
}
#define EMULATOR_REDUCTION(name, T, start, step) \
    inline T name(u32 mask, T value) { \
        return emulator::fold(#name, mask, value, T(start), [](T a, T b, int) { return step; }); \
    }
#define EMULATOR_REDUCTIONS(T) \
    EMULATOR_REDUCTION(__reduce_add_sync, T, 0, T(u32(a) + u32(b))) \
    EMULATOR_REDUCTION(__reduce_max_sync, T, value, max(a, b)) \
    EMULATOR_REDUCTION(__reduce_min_sync, T, value, min(a, b))
EMULATOR_REDUCTIONS(int) EMULATOR_REDUCTIONS(u32) EMULATOR_REDUCTION(__reduce_or_sync, u32, 0, a | b)
