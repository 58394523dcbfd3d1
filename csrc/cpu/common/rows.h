// Reductions over one or two rows. The order of the additions depends on the length alone, so
// equal rows give equal bits wherever they lie.
#pragma once

#include "cpu/common/simd.h"

namespace fastmlr::FASTMLR_ISA {

// Σ term(a[c], b[c]), where `term` takes floats and vectors alike.
template <typename Term>
FASTMLR_INLINE float sum_terms(const float* a, const float* b, int64_t count, Term term) {
  constexpr int64_t kRun = 1024;  // restart the float sums, or their error grows with the length
  double total = 0;
  int64_t c = 0;
  while (c + kLanes <= count) {
    const int64_t end = smaller(count, c + kRun);
    Vec even{}, odd{};
    for (; c + 2 * kLanes <= end; c += 2 * kLanes) {
      even += term(load(a + c), load(b + c));
      odd += term(load(a + c + kLanes), load(b + c + kLanes));
    }
    if (c + kLanes <= end) {
      even += term(load(a + c), load(b + c));
      c += kLanes;
    }
    total += sum(even + odd);
  }
  for (; c < count; ++c) total += term(a[c], b[c]);
  return static_cast<float>(total);
}

FASTMLR_INLINE float dot(const float* a, const float* b, int64_t count) {
  return sum_terms(a, b, count, [](auto x, auto y) { return x * y; });
}

FASTMLR_INLINE float squared_distance(const float* a, const float* b, int64_t count) {
  return sum_terms(a, b, count, [](auto x, auto y) { return (x - y) * (x - y); });
}

// Σ term(c) in double precision.
template <typename Term>
FASTMLR_INLINE double sum_in_double(int64_t count, Term term) {
  constexpr int kChains = 16;
  double chains[kChains] = {}, total = 0;
  int64_t c = 0;
  for (; c + kChains <= count; c += kChains) {
#pragma omp simd
    for (int chain = 0; chain < kChains; ++chain) chains[chain] += term(c + chain);
  }
  for (; c < count; ++c) total += term(c);
  for (int chain = 0; chain < 4; ++chain) {
    total += (chains[chain] + chains[chain + 4]) + (chains[chain + 8] + chains[chain + 12]);
  }
  return total;
}

inline double precise_dot(const float* a, const float* b, int64_t count) {
  constexpr int kHalf = kLanes / 2;
  Doubles chains[4] = {};
  int64_t c = 0;
  for (; c + 4 * kHalf <= count; c += 4 * kHalf) {
#pragma GCC unroll 4
    for (int chain = 0; chain < 4; ++chain) {
      chains[chain] +=
          load_as_doubles(a + c + chain * kHalf) * load_as_doubles(b + c + chain * kHalf);
    }
  }
  for (; c + kHalf <= count; c += kHalf)
    chains[0] += load_as_doubles(a + c) * load_as_doubles(b + c);
  const Doubles lanes = (chains[0] + chains[1]) + (chains[2] + chains[3]);
  double total = 0;
  for (int lane = 0; lane < kHalf / 2; ++lane) total += lanes[lane] + lanes[lane + kHalf / 2];
  for (; c < count; ++c) total += double{a[c]} * b[c];
  return total;
}

// In double precision, where the inverse norm of any row of floats fits.
inline void multiply_row(const float* row, double scale, int64_t count, float* __restrict scaled) {
  for (int64_t c = 0; c < count; ++c) scaled[c] = static_cast<float>(row[c] * scale);
}

// 1 / ‖row‖, and 0 for the zero vector. No float's square overflows or vanishes in a double.
inline double inverse_norm(const float* row, int64_t count) {
  const double square = precise_dot(row, row, count);
  return square == 0 ? 0 : 1 / std::sqrt(square);
}

}  // namespace fastmlr::FASTMLR_ISA
