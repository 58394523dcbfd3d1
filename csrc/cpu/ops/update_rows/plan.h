#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

// A gradient's squared norm. Where its rows repeat or do not rise, first their sums.
struct MergeRowsPlan {
  int64_t count, width;  // of the rows once they are merged
  Matrix gradient;       // contiguous
  // Row i is the sum of the gradient's rows order[starts[i]] to order[starts[i + 1] - 1]. These
  // three are null if there is nothing to merge.
  const int64_t *starts, *order;
  float* merged;  // [count, width]
  double* squared_norm;
};

enum class UpdateRule { adam, adagrad };

// fastmlr/ops/update_rows/reference.py has the formulas.
struct UpdateRowsPlan {
  UpdateRule rule;
  int64_t count, width;
  const int64_t* rows;  // [count], rising; null for all rows
  Matrix gradient;      // [count, width], contiguous
  void* weight;         // [all rows, width]
  Dtype weight_dtype;
  float* means;         // like the weight; null without momentum
  float* squares;       // like the weight for Adam, and [all rows] for Adagrad
  int32_t* last_steps;  // [all rows]: when each was last updated; null unless rows catch up
  int64_t step;         // this one, from 1
  double rate, beta1, beta2, epsilon, weight_decay;
  uint32_t seed;
};

FASTMLR_KERNEL(merge_rows, MergeRowsPlan);
FASTMLR_KERNEL(update_rows, UpdateRowsPlan);

}  // namespace fastmlr
