#pragma once

#include "common/call.h"

namespace fastmlr {

// A matrix over the pairs of `points` [n, m] or [batch, n, m]: one [n, n] for all, or one each.
inline Matrix pair_matrix(const Call& call, const char* name, const Shape& points) {
  const int64_t n = points[-2];
  const bool shared = call.shape(name, 2, points.rank).rank == 2;
  return call.matrix(name, shared ? Shape{n, n} : Shape{points.batch(), n, n});
}

}  // namespace fastmlr
