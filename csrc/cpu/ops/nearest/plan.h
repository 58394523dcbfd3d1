#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

enum class Metric { euclidean, cosine };

struct NearestPlan {
  int64_t query_count, n, d, k;
  Metric metric;
  const float *queries, *codebook;  // [query_count, d], [n, d]
  float* distances;                 // [query_count, k]
  int64_t* indices;                 // [query_count, k]
};

FASTMLR_KERNEL(nearest, NearestPlan);

}  // namespace fastmlr
