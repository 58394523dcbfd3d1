#pragma once

#include "cpu/common/simd.h"

namespace fastmlr::FASTMLR_ISA {

// The kernels work on points times a power of two that brings the largest coordinate near 1. That
// changes no rounding, and squares then neither overflow nor vanish, whatever the points' unit.
struct Scale {
  float factor, inverse;
};

inline Scale scale_of(const float* coordinates, int64_t count) {
  int32_t largest = 0;  // as integers, magnitudes keep their order
  for (int64_t at = 0; at < count; ++at) {
    const int32_t bits = __builtin_bit_cast(int32_t, coordinates[at]) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  const int exponent = static_cast<int>(smaller(larger((largest >> 23) - 127, -126), 126));
  return {std::ldexp(1.0f, -exponent), std::ldexp(1.0f, exponent)};
}

}  // namespace fastmlr::FASTMLR_ISA
