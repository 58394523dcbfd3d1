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

  // For n < m, PᵀP and EᵀE each have m - n more eigenvalues of 0 than the small Gram matrices.
  double penalty_past_the_rank() const { return n < m ? 2 * alpha * (m - n) : 0; }
};

// Up to this many rows or columns, tiles do not pay.
constexpr int kMostInRegisters = 4;

FASTMLR_KERNEL(register_dcca, DccaPlan);
FASTMLR_KERNEL(tiled_dcca, DccaPlan);

}  // namespace fastmlr
