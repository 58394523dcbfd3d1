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
constexpr int kFewPoints = 8;
// Up to this m, direct differences beat the products.
constexpr int kFewDimensions = 4;

FASTMLR_KERNEL(few_points_stress, StressPlan);
FASTMLR_KERNEL(few_dimensions_stress, StressPlan);
FASTMLR_KERNEL(tiled_stress, StressPlan);

}  // namespace fastmlr
