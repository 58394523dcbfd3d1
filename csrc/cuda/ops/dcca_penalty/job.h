#pragma once

#include "cuda/common/context.h"

namespace fastmlr::gpu {

struct Dcca {
  int64_t batch, n, m;
  double alpha;
  Matrix sides[2];      // P and E
  float* value;         // [batch]
  float* gradients[2];  // each [batch, n, m] or null
};

void dcca(const Dcca& job, Context& context);

}  // namespace fastmlr::gpu
