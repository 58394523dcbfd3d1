// The rows that may still be among a query's k best, each with an interval that holds its cost.
#pragma once

#include "cpu/ops/search/panels.h"

namespace fastmlr::FASTMLR_ISA {

#if FASTMLR_LANES == 8 && defined(__AVX2__)
// For each set of 8 lanes, their numbers in order, a byte each.
inline constexpr struct LaneOrders {
  uint64_t of[256] = {};
  constexpr LaneOrders() {
    for (int bits = 1; bits < 256; ++bits) {
      of[bits] = of[bits & (bits - 1)] << 8 | __builtin_ctz(bits);
    }
  }
} kLaneOrders;
#endif

// Stores the lanes whose bits are set side by side. It may write a whole vector.
FASTMLR_INLINE void store_chosen(void* to, Vec v, uint32_t bits) {
#if FASTMLR_LANES == 16 && defined(__AVX512F__)
  _mm512_storeu_ps(to, _mm512_mask_compress_ps(v, static_cast<__mmask16>(bits), v));
#elif FASTMLR_LANES == 8 && defined(__AVX2__)
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kLaneOrders.of[bits]));
  _mm256_storeu_ps(static_cast<float*>(to), _mm256_permutevar8x32_ps(v, order));
#else
  for (Word* next = static_cast<Word*>(to); bits; bits &= bits - 1) {
    *next++ = ((Words)v)[__builtin_ctz(bits)];
  }
#endif
}

// Bit l is set where lane l of a is above that of b.
FASTMLR_INLINE uint32_t bits_above(Vec a, Vec b) {
#if FASTMLR_LANES == 16 && defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);  // with no vector of masks in between
#else
  return to_bits(a > b);
#endif
}

constexpr uint32_t kAllLanes = (1u << kLanes) - 1;

// The bits of the lanes that lie among the first `count`.
FASTMLR_INLINE uint32_t first_lanes(int64_t count) {
  return count < kLanes ? (1u << count) - 1 : kAllLanes;
}

// An end that is NaN says nothing about the cost. Each array has room for one more vector.
struct Shortlist {
  float *lows, *highs;
  int32_t* indices;
  int64_t count;

  FASTMLR_INLINE void append(Vec low, Vec high, Mask index, uint32_t bits) {
    const int64_t at = count;
    store_chosen(lows + at, low, bits);
    store_chosen(highs + at, high, bits);
    store_chosen(indices + at, (Vec)index, bits);
    count = at + __builtin_popcount(bits);
  }

  // Drops the rows whose cost is surely above the bound.
  void drop_above(float bound);

  // Lists the rows whose low end is above `floor` but not above `ceiling`, and returns how many.
  // With a `floor` of NaN there is none, and rows with no low end are listed too.
  int64_t between(float floor, float ceiling, int32_t* chosen) const;
};

// A value that at least k ≤ count of `values` do not exceed, and unless they tie, at most `most`.
// A NaN counts as `unknown`. `ranks` is scratch for count + kLanes numbers.
float near_kth_lowest(const float* values, int64_t count, int64_t k, int64_t most, float unknown,
                      int32_t* ranks);

}  // namespace fastmlr::FASTMLR_ISA
