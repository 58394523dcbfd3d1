#pragma once

#include "common/output.h"
#include "cpu/common/kernel.h"

namespace fastmlr {

constexpr int64_t kDirectRows = 3;  // up to which the forward pass packs nothing

struct RegionInputs {
  int64_t batch, r, n, d;
  double temperature;      // 0 for no competition
  bool in_pairs;           // the products' factors are rounded to bfloat16
  bool has_exact_pairs;    // the labels are bfloat16 already, and centring would round them
  Matrix regions, labels;  // [batch · r, d] and [n, d]: contiguous, in float32 or bfloat16
};

struct BestRegionPlan {
  RegionInputs inputs;
  float* scores;     // [batch, n]
  int64_t* indices;  // [batch, n]
  float* table;      // [batch, r, n]: the products, for the gradient; or null
};

struct RegionGradientPlan {
  RegionInputs inputs;
  const float* upstream;   // [batch, n]
  const int64_t* indices;  // [batch, n], each below r
  const float* table;      // the forward pass's, or null to compute its rows again
  Gradient for_regions, for_labels;
  Output regions_gradient;  // [batch, r, d]
  Output labels_gradient;   // [n, d]
};

FASTMLR_KERNEL(best_region, BestRegionPlan);
FASTMLR_KERNEL(region_gradient, RegionGradientPlan);

}  // namespace fastmlr
