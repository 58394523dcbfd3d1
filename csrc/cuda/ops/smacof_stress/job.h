#pragma once

#include "cuda/common/context.h"

namespace fastmlr::gpu {

struct Stress {
  int64_t batch, n, m;
  Matrix z, dissimilarity, weights;  // without weights, their data is null
  float* value;                      // [batch]
  float* gradient;                   // [batch, n, m] or null
};

void stress(const Stress& job, Context& context);

}  // namespace fastmlr::gpu
