// The step between the vendor's two float64 products: from some rows of Z Zᵀ to their pulls.
#pragma once

#include "cuda/common/load.cuh"
#include "cuda/ops/smacof_stress/job.h"

namespace fastmlr::gpu {

// As shares of ‖z_i‖² + ‖z_j‖²: the d² below which a float64 product has lost too many digits, and
// the one below which the second product would cancel altogether.
constexpr double kDirectShare = 0x1p-26, kEqualShare = 0x1p-80;

struct PullsShared {
  BlockSum stress, total;
};

// A block takes one row. Its diagonal gets -Σ_j p_ij, so that the row times Z is the gradient.
static __global__ void __launch_bounds__(kThreads, 4)
    stress_pulls(const __grid_constant__ Pulls job) {
  const Stress& stress = job.stress;
  Coordinates block{blockIdx.x};
  const int64_t i = job.first + block.take(job.rows), problem = block.rest;
  const auto entry = [&](const Matrix& x, int64_t row, int64_t column) {
    const int64_t at = problem * x.batch_stride + row * x.row_stride + column * x.column_stride;
    float value;
    with_reader(x, [&](auto read) { value = read(at); });
    return value;
  };
  double* const row = job.products + blockIdx.x * stress.n;
  const double* const norms = job.norms + problem * stress.n;

  double terms = 0, total = 0;
  for (int64_t j = thread_number(); j < stress.n; j += kThreads) {
    if (j == i) continue;
    const double both = norms[i] + norms[j];
    double square = both - 2 * row[j];
    if (square < kDirectShare * both) {
      square = 0;
      for (int64_t k = 0; k < stress.m; ++k) {
        const double gap = entry(stress.z, i, k) - entry(stress.z, j, k);
        square += gap * gap;
      }
    }
    const float distance = sqrtf(static_cast<float>(square));
    const float error = distance - entry(stress.dissimilarity, i, j);
    const float error_back = distance - entry(stress.dissimilarity, j, i);
    const bool weighted = stress.weights.data;
    const float force = weighted ? entry(stress.weights, i, j) * error : error;
    const float force_back = weighted ? entry(stress.weights, j, i) * error_back : error_back;
    const bool equal = distance == 0 || square < kEqualShare * both;
    const double pull = equal ? 0 : -2 * (force + force_back) / distance;
    terms += force * error;
    total += pull;
    row[j] = pull;
  }
  auto& shared = shared_memory<PullsShared>();
  shared.stress.put(terms);
  total = shared.total(total);  // its barrier also completes the other sum
  if (thread_number() == 0) {
    row[i] = -total;
    job.terms[blockIdx.x] = shared.stress.total();
  }
}

}  // namespace fastmlr::gpu
