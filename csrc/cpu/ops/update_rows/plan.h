#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

struct UpdateRowsPlan {
  int64_t count, width;
  const int64_t* rows;      // [count], rising
  const float* gradient;    // [count, width]
  float *weight, *squares;  // [all rows, width]; `squares` is the gradient's running mean square
  int32_t* last_steps;      // [all rows]: when each was last updated
  int32_t step;
  float memory, decay;  // what a step leaves of `squares`, and of `weight`
  float rate, epsilon;
};

FASTMLR_KERNEL(update_rows, UpdateRowsPlan);

}  // namespace fastmlr
