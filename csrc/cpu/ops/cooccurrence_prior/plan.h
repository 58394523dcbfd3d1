#pragma once

#include "cpu/common/kernel.h"
#include "cpu/ops/topk_prior/plan.h"

namespace fastmlr {

enum class LabelForm { dense, listed };

struct CooccurrencePlan {
  int64_t rows, n, k;
  RowWeights weights;
  LabelForm form;
  Matrix labels;  // dense: [rows, n]
  // Listed: each positive's row and label, once, with the rows ascending.
  int64_t positives;
  const int64_t *positive_rows, *positive_labels;
  int64_t* indices;  // [n, k]
  float* values;     // [n, k]
};

FASTMLR_KERNEL(cooccurrence_prior, CooccurrencePlan);

}  // namespace fastmlr
