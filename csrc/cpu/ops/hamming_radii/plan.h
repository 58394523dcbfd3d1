#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

struct RadiiPlan {
  int64_t n, words, k;   // 1 ≤ k < n
  const uint64_t* bits;  // [words, n]
  int32_t* radii;        // [n]
};

FASTMLR_KERNEL(radii, RadiiPlan);

}  // namespace fastmlr
