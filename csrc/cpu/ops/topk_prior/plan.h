#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

// Whether the similarities are the cosines of embeddings, or are given.
enum class Source { embeddings, similarity };

// How a row's kept similarities become its values: Ā, or with the softmax A*.
struct RowWeights {
  enum class Form { shares, softmax } form;
  double s, tau;
};

struct PriorPlan {
  int64_t n, d, k;
  Source source;
  RowWeights weights;
  const float* embeddings;  // [n, d]
  Matrix similarity;        // [n, n]
  float* values;            // [n, k]
  int64_t* indices;         // [n, k]
  float* kept;              // [n, k] the similarities behind the values
};

struct PriorBackwardPlan {
  int64_t n, d, k;
  Source source;
  RowWeights weights;
  const float *upstream, *kept;  // [n, k]
  const int64_t* indices;        // [n, k]
  const float* embeddings;       // [n, d]
  float* gradient;               // [n, d] of the embeddings, or [n, k] of the kept similarities
};

FASTMLR_KERNEL(prior, PriorPlan);
FASTMLR_KERNEL(prior_backward, PriorBackwardPlan);

}  // namespace fastmlr
