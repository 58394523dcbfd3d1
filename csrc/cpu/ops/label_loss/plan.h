#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

// As `Rule` in fastmlr/ops/label_loss/rule.py, which gives the formulas.
struct LossRule {
  enum class Kind { bce, lsan, asl, squared_hinge, hill, splc };

  Kind kind;
  float smoothing, margin, gamma, negative_gamma, clip, threshold, hill_weight;
};

// A [rows, labels] matrix of targets, or of which of them are known.
struct Labels {
  enum class Form { absent, floats, bytes, sparse };

  Form form;
  int64_t count;  // of labels
  Matrix floats = {};
  const uint8_t* bytes = nullptr;
  // Sparse: row i's entries are those from offsets[i] to offsets[i + 1] − 1, by ascending column.
  // A column of −1 is padding, and every entry that is not listed is `background`.
  const int64_t *offsets = nullptr, *columns = nullptr;
  const float* values = nullptr;
  float background = 0;
  const int64_t* chosen = nullptr;  // if given, label j is the sparse matrix's column chosen[j]
};

enum class Reduction { none, sum, mean };

struct LabelLossPlan {
  int64_t rows, labels;
  Matrix logits;
  Labels targets, known;
  LossRule rule;
  Reduction reduction;
  Gradient gradient_mode;
  float* value;     // a scalar, or [rows, labels] without a reduction
  float* gradient;  // [rows, labels]
};

FASTMLR_KERNEL(label_loss, LabelLossPlan);

}  // namespace fastmlr
