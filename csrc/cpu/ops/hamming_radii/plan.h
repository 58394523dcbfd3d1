#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

struct RadiiPlan {
  int64_t n, labels, k;    // 1 ≤ k < n
  int64_t member_count;    // of all the sets together
  const int64_t* offsets;  // [n + 1]; set i has the members offsets[i] to offsets[i + 1] - 1
  const int64_t* members;  // [member_count]
  int32_t* radii;          // [n]
};

FASTMLR_KERNEL(radii, RadiiPlan);

}  // namespace fastmlr
