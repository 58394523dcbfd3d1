#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

// Arrays of two hold P's entry, then E's.
struct DccaPlan {
  int64_t batch, n, m;
  double alpha;
  Gradient gradient_modes[2];
  const float* sides[2];  // [batch, n, m]
  float* value;           // [batch]
  float* gradients[2];    // [batch, n, m]
};

FASTMLR_KERNEL(dcca, DccaPlan);

}  // namespace fastmlr
