#pragma once

#include "cuda/common/context.h"

namespace fastmlr::gpu {

struct Stress {
  int64_t batch, n, m;
  Matrix z, dissimilarity, weights;  // without weights, their data is null
  float* value;                      // [batch]
  float* gradient;                   // [batch, n, m] or null
};

// For the vendor's route: `rows` points from `first` on, against all n. Z is centred here.
struct Pulls {
  Stress stress;  // without its outputs
  int64_t first, rows;
  const double* norms;  // [batch, n] ‖z_i‖²
  double* products;     // [batch, rows, n] z_i · z_j, to be replaced by the pulls
  double* terms;        // [batch, rows] each point's part of the value
};

void stress(const Stress& job, Context& context);
void pulls(const Pulls& job, Context& context);

}  // namespace fastmlr::gpu
