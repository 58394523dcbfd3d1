#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

struct PeakPlan {
  int64_t rounds;
  double* operations;  // the floating-point operations that were done
};

FASTMLR_KERNEL(multiply_add, PeakPlan);

}  // namespace fastmlr
