#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

enum class Weighting { uniform, given };

struct StressPlan {
  int64_t batch, n, m;
  Weighting weighting;
  Gradient gradient_mode;
  const float* z;                 // [batch, n, m]
  Matrix dissimilarity, weights;  // [batch, n, n]
  float* value;                   // [batch]
  float* gradient;                // [batch, n, m]
};

// Up to this n, vectors of pairs would be mostly padding.
constexpr int kTiny = 8;
// Up to this m, direct differences beat the products.
constexpr int kNarrow = 4;

FASTMLR_KERNEL(tiny_stress, StressPlan);
FASTMLR_KERNEL(narrow_stress, StressPlan);
FASTMLR_KERNEL(wide_stress, StressPlan);

}  // namespace fastmlr
