#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

// Compressed lists: list i is members[offsets[i]] to members[offsets[i + 1] - 1].
struct Lists {
  const int64_t* offsets;
  const int32_t* members;
};

enum class RowLayout { dense, sparse };
enum class Listed { known, unknown };

struct LinearSvmPlan {
  int64_t rows, features, labels;
  RowLayout layout;
  Lists columns;        // of each row; not read for dense rows
  const float* values;  // beside `columns`, or [rows, features]
  const float* costs;   // [rows]: C, above 0
  Lists positives;      // each label's rows
  Lists listed;         // likewise
  Listed listed_are;
  // A model is solved on the first ends[0] rows, carried on to the first ends[1], and so on.
  int64_t stages;
  const int64_t* ends;
  float intercept;        // the value of the constant feature that carries the bias
  float tolerance;        // a row whose margin is off by less is left alone
  const int64_t* rounds;  // [stages]: the most passes over all rows
  int64_t revisits;       // after each of those, the most passes over the rows that still move
  float least;            // smaller weights are dropped,
  int64_t most;           // and so are all but a label's largest `most`
  int32_t* counts;        // [stages, labels], of the weights that are kept
  float* biases;          // [stages, labels]
  int32_t* kept;          // [stages, labels, most]: their features, in no order
  float* weights;         // [stages, labels, most]
};

FASTMLR_KERNEL(linear_svm, LinearSvmPlan);

}  // namespace fastmlr
