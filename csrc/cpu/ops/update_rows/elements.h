// Reading and writing float32, float16 and bfloat16, a whole vector or one element at a time.
#pragma once

#include "common/matrix.h"
#include "cpu/common/simd.h"

namespace fastmlr::FASTMLR_ISA {

// Gives each bit of the result a share in every bit of x. These are MurmurHash3's last steps.
template <typename Words>
FASTMLR_INLINE Words scramble(Words x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

// Within a template, GCC sees the size of a vector only if its type comes from another one.
template <typename T, int lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * lanes)));
};

template <int lanes>
struct Elements {
  using Floats = typename VectorOf<float, lanes>::Type;
  using Words = typename VectorOf<uint32_t, lanes>::Type;
  using Integers = typename VectorOf<int32_t, lanes>::Type;
  using Halves = typename VectorOf<uint16_t, lanes>::Type;

  static FASTMLR_INLINE Floats read(const void* array, int64_t at, Dtype dtype = Dtype::float32) {
    if (dtype == Dtype::float32) {
      Floats x;
      std::memcpy(&x, static_cast<const float*>(array) + at, sizeof x);
      return x;
    }
    Halves stored;
    std::memcpy(&stored, static_cast<const uint16_t*>(array) + at, sizeof stored);
    const Words bits = __builtin_convertvector(stored, Words);
    if (dtype == Dtype::bfloat16) return (Floats)(bits << 16);
    const Words size = bits & 0x7fffu, normal = (size << 13) + (112u << 23);
    const Floats subnormal = __builtin_convertvector((Integers)size, Floats) * 0x1p-24f;
    const Words finite = size < 0x400u ? (Words)subnormal : normal;
    return (Floats)((size >= 0x7c00u ? normal | 0x7f800000u : finite) | ((bits ^ size) << 16));
  }

  static FASTMLR_INLINE void write(float* array, int64_t at, Floats x) {
    std::memcpy(array + at, &x, sizeof x);
  }

  // A half type is rounded up or down at random, with the chances that keep its mean at x. The
  // random bits follow from `key` and the element's place, whichever thread has it.
  static FASTMLR_INLINE void write(void* array, int64_t at, Dtype dtype, Floats x, uint32_t key) {
    if (dtype == Dtype::float32) return write(static_cast<float*>(array), at, x);
    Words places = {};
    for (int lane = 0; lane < lanes; ++lane) places[lane] = lane;
    const Words noise = scramble(places + (key + static_cast<uint32_t>(at)));
    Words bits;
    if (dtype == Dtype::bfloat16) {
      bits = x == x ? ((Words)x + (noise >> 16)) >> 16 : Words{} + 0x7fc0u;
    } else {
      const Words size = ((Words)x & 0x7fffffffu) + (noise >> 19);
      // Adding ½ rounds to the nearest multiple of 2⁻²⁴, which it leaves in the lowest bits.
      const Words subnormal = (Words)((Floats)(size & ~0x1fffu) + 0.5f) - 0x3f000000u;
      const Words finite = size < (113u << 23) ? subnormal : (size >> 13) - (112u << 10);
      bits = (finite > 0x7c00u ? Words{} + 0x7c00u : finite) | (((Words)x >> 16) & 0x8000u);
      bits = x == x ? bits : Words{} + 0x7e00u;
    }
    const Halves stored = __builtin_convertvector(bits, Halves);
    std::memcpy(static_cast<uint16_t*>(array) + at, &stored, sizeof stored);
  }

  static FASTMLR_INLINE Floats root(Floats x) {
    if constexpr (lanes == 1) {
      return Floats{std::sqrt(x[0])};
    } else {
      return square_root(x).value;
    }
  }
};

// Calls body(Elements<lanes>{}, place) on whole vectors of [0, count), and then on what is left.
template <typename Body>
FASTMLR_INLINE void for_elements(int64_t count, Body body) {
  int64_t place = 0;
  for (; place + kLanes <= count; place += kLanes) body(Elements<kLanes>{}, place);
  for (; place < count; ++place) body(Elements<1>{}, place);
}

// Of `count` elements from `first`.
inline double sum_of_squares(const void* array, Dtype dtype, int64_t first, int64_t count) {
  constexpr int kChains = 4;
  constexpr int64_t kRun = 4096;  // restart the float sums, or their error grows with the length
  const int64_t end = first + count;
  double total = 0;
  int64_t at = first;
  while (at + kLanes <= end) {
    const int64_t stop = smaller(end, at + kRun);
    Vec sums[kChains] = {};
    for (; at + kChains * kLanes <= stop; at += kChains * kLanes) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; ++chain) {
        const Vec x = Elements<kLanes>::read(array, at + chain * kLanes, dtype);
        sums[chain] += x * x;
      }
    }
    for (; at + kLanes <= stop; at += kLanes) {
      const Vec x = Elements<kLanes>::read(array, at, dtype);
      sums[0] += x * x;
    }
    total += sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  for (; at < end; ++at) {
    const float x = Elements<1>::read(array, at, dtype)[0];
    total += x * x;
  }
  return total;
}

}  // namespace fastmlr::FASTMLR_ISA
