// Vectors of floats. Every kernel is compiled once per FASTMLR_ISA, with FASTMLR_LANES per vector.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define FASTMLR_INLINE inline __attribute__((always_inline))

namespace fastmlr::FASTMLR_ISA {

constexpr int kLanes = FASTMLR_LANES;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Mask = int32_t __attribute__((vector_size(4 * kLanes)));  // a true lane is -1
using Lanes = std::make_integer_sequence<int, kLanes>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }

// An odd number of cache lines: walking down a column then uses every cache set.
constexpr int64_t padded_stride(int64_t columns) { return (ceil_div(columns, 16) | 1) * 16; }

FASTMLR_INLINE Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

FASTMLR_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

using Doubles = double __attribute__((vector_size(4 * kLanes)));  // half as many lanes

FASTMLR_INLINE Doubles load_as_doubles(const float* from) {
#if FASTMLR_LANES == 16 && defined(__AVX512F__)  // GCC would convert these in two halves
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));
#elif FASTMLR_LANES == 8 && defined(__AVX__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  Doubles v;
  for (int lane = 0; lane < kLanes / 2; ++lane) v[lane] = from[lane];
  return v;
#endif
}

// Starts loading `count` elements at base[offset], which may lie outside the array.
template <typename T>
FASTMLR_INLINE void prefetch(const T* base, int64_t offset, int64_t count) {
  const uintptr_t first = reinterpret_cast<uintptr_t>(base) + offset * sizeof(T);
  for (uintptr_t byte = 0; byte < count * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + byte));
  }
}

// Hides how an address or an offset was reached, so that the compiler keeps it in one register and
// does not derive others from it.
template <typename T>
FASTMLR_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

FASTMLR_INLINE Vec splat(float x) { return x - Vec{}; }

template <int... lane>
FASTMLR_INLINE Mask lane_numbers(std::integer_sequence<int, lane...>) {
  return Mask{lane...};
}
FASTMLR_INLINE Mask lane_numbers() { return lane_numbers(Lanes{}); }

FASTMLR_INLINE Vec keep(Mask mask, Vec v) { return (Vec)(mask & (Mask)v); }

// Bit l of the result is lane l of the mask.
FASTMLR_INLINE uint32_t to_bits(Mask mask) {
#if FASTMLR_LANES == 16 && defined(__AVX512DQ__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif FASTMLR_LANES == 8 && defined(__AVX__)
  return _mm256_movemask_ps((__m256)mask);
#elif FASTMLR_LANES == 4 && defined(__SSE2__)
  return _mm_movemask_ps((__m128)mask);
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= (mask[lane] & 1u) << lane;
  return bits;
#endif
}

// x where bit l is set for lane l, and otherwise slope · x.
FASTMLR_INLINE Vec scale_unset(uint32_t bits, Vec x, float slope) {
#if FASTMLR_LANES == 16 && defined(__AVX512F__)
  return _mm512_mask_mov_ps(slope * x, static_cast<__mmask16>(bits), x);
#else
  return ((Mask{} + static_cast<int32_t>(bits)) & ((Mask{} + 1) << lane_numbers())) != 0
             ? x
             : slope * x;
#endif
}

struct Root {
  Vec value, inverse;  // both 0 for 0
};

FASTMLR_INLINE Root square_root(Vec x) {
#if FASTMLR_LANES == 16 && defined(__AVX512F__)
  // Intel's divider takes 30 cycles for these two. A Newton step each on an estimate takes 5.
  const Vec estimate = _mm512_maskz_rsqrt14_ps(_mm512_cmp_ps_mask(x, Vec{}, _CMP_NEQ_UQ), x);
  const Vec rough = x * estimate, root = rough + (x - rough * rough) * (0.5f * estimate);
  return {root, estimate + estimate * (1 - root * estimate)};
#else
  Vec root;  // one instruction, given -fno-math-errno
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = __builtin_sqrtf(x[lane]);
  return {root, keep(x != 0, 1 / root)};
#endif
}

// Seen as runs of `width` lanes, the even (or odd) runs of a and b in turn.
template <int width, bool odd, int... lane>
FASTMLR_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b,
                                 ((lane & width ? kLanes : 0) + (lane & ~width) + odd * width)...);
#else
  return __builtin_shuffle(a, b,
                           Mask{((lane & width ? kLanes : 0) + (lane & ~width) + odd * width)...});
#endif
}

template <int width = kLanes / 2>
FASTMLR_INLINE float sum(Vec v) {
  v += interleave<width, true>(v, v, Lanes{});
  if constexpr (width == 1) {
    return v[0];
  } else {
    return sum<width / 2>(v);
  }
}

template <int width = 1>
FASTMLR_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & width) continue;
    const Vec a = rows[row], b = rows[row + width];
    rows[row] = interleave<width, false>(a, b, Lanes{});
    rows[row + width] = interleave<width, true>(a, b, Lanes{});
  }
  if constexpr (2 * width < kLanes) transpose<2 * width>(rows);
}

// Calls body(std::integral_constant<int, count>) for a run-time count in [1, most].
template <int most, typename Body>
FASTMLR_INLINE void with_constant(int64_t count, Body&& body) {
  if constexpr (most > 1) {
    if (count < most) return with_constant<most - 1>(count, body);
  }
  body(std::integral_constant<int, most>{});
}

}  // namespace fastmlr::FASTMLR_ISA
