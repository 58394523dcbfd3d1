// Exponentials and logarithms of vectors, each within a few roundings. NaN gives NaN.
#pragma once

#include <initializer_list>

#include "cpu/common/simd.h"

namespace fastmlr::FASTMLR_ISA {

using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

// eˣ for x ≤ 0; it is 0 below the range of normal floats.
FASTMLR_INLINE Vec exp_of_negative(Vec x) {
  // x = n ln 2 + rest. Adding 1.5 · 2²³ rounds to a whole number, and leaves it in the low bits.
  constexpr float kRounder = 0x1.8p23f, kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  const Vec shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec rest = x - n * kLn2High - n * kLn2Low;
  Vec series = splat(1.f / 720);
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = series * rest + term;
  }
  const Vec two_to_the_n = (Vec)(((Bits)shifted + 127) << 23);
  return x < -87.f ? Vec{} : series * two_to_the_n;
}

// log((1 + s) / (1 − s)) for |s| ≤ 1/3, by its series.
FASTMLR_INLINE Vec log_of_ratio(Vec s) {
  const Vec square = s * s;
  Vec series = splat(2.f / 13);
  for (const float term : {2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f}) {
    series = series * square + term;
  }
  return series * s;
}

// For x > 0. Gives about −88 for 0.
FASTMLR_INLINE Vec logarithm(Vec x) {
  // x = m · 2ⁿ with m between √½ and √2.
  const Bits offset = (Bits)x - 0x3f3504f3u;
  const Vec n = __builtin_convertvector((Mask)offset >> 23, Vec);
  const Vec m = (Vec)((Bits)x - (offset & 0xff800000u));
  return x == x ? n * 0.693147181f + log_of_ratio((m - 1) / (m + 1)) : x;
}

// A power of numbers in [0, 1], with 0⁰ = 1.
class Power {
 public:
  explicit Power(float exponent)
      : exponent_(exponent), is_small_whole_(exponent <= 8 && exponent == std::floor(exponent)) {}

  FASTMLR_INLINE Vec operator()(Vec base) const {
    if (!is_small_whole_) return base == 0 ? Vec{} : exp_of_negative(exponent_ * logarithm(base));
    Vec result = splat(1);
    for (int factor = 0; factor < static_cast<int>(exponent_); ++factor) result *= base;
    return result;
  }

 private:
  float exponent_;
  bool is_small_whole_;
};

// p = σ(x), q = 1 − p, and their logarithms. None of them cancels, however large x is.
struct Sigmoid {
  FASTMLR_INLINE explicit Sigmoid(Vec x) {
    const Mask above = x > 0;
    const Vec e = exp_of_negative(above ? -x : x);
    const Vec reciprocal = 1 / ((1 + e) * (2 + e));  // one division serves both quotients
    const Vec high = (2 + e) * reciprocal, low = e * high;
    const Vec log_high = -log_of_ratio(e * (1 + e) * reciprocal);  // −log(1 + e)
    p = above ? high : low;
    q = above ? low : high;
    log_p = above ? log_high : log_high + x;
    log_q = above ? log_high - x : log_high;
  }

  Vec p, q, log_p, log_q;
};

// While it lives, this thread takes numbers under 10⁻³⁸ for 0. Arithmetic on them is a hundred
// times slower on x86, and a confident model's gradients are full of them.
class FlushTinyNumbers {
#if defined(__SSE2__)
 public:
  FlushTinyNumbers() : before_(_mm_getcsr()) { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~FlushTinyNumbers() { _mm_setcsr(before_); }

 private:
  unsigned before_;
#endif
};

}  // namespace fastmlr::FASTMLR_ISA
