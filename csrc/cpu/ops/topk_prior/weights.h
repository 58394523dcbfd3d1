// One row of the label prior, from its kept similarities. Slot 0 is the label itself.
#pragma once

#include "cpu/common/exp_log.h"
#include "cpu/common/rows.h"
#include "cpu/ops/topk_prior/plan.h"

namespace fastmlr::FASTMLR_ISA {

// max(x, 0) that keeps NaN.
FASTMLR_INLINE double positive_part(float x) { return x <= 0 ? 0 : x; }

// Writes the row of Ā or of A*, and returns σ. `values` must have room for whole vectors.
inline double weigh_row(const float* kept, int64_t k, RowWeights weights,
                        double* __restrict values) {
  const double s = weights.s, tau = weights.tau;
  const double sigma = sum_in_double(k - 1, [=](int64_t j) { return positive_part(kept[j + 1]); });
  const double scale = sigma == 0 ? 0 : s / sigma;
  values[0] = sigma == 0 ? 1 : 1 - s;
  for (int64_t j = 1; j < k; ++j) values[j] = scale * positive_part(kept[j]);
  if (weights.form == RowWeights::Form::softmax) {
    const double top = k > 1 && values[1] > values[0] ? values[1] : values[0];  // kept descends
    const double sharpness = 1 / std::fmax(tau, 1e-300);
    for (int64_t j = k; j % kLanes; ++j) values[j] = 0;
    for (double* some = values; some < values + k; some += kLanes) {
      float powers[kLanes];
#pragma omp simd
      for (int j = 0; j < kLanes; ++j) powers[j] = static_cast<float>((some[j] - top) * sharpness);
      store(powers, exp_of_negative(load(powers)));
#pragma omp simd
      for (int j = 0; j < kLanes; ++j) some[j] = some[j] != 0 ? double{powers[j]} : 0;
    }
    const double share = 1 / sum_in_double(k, [=](int64_t j) { return values[j]; });
    for (int64_t j = 0; j < k; ++j) values[j] *= share;
  }
  return sigma;
}

}  // namespace fastmlr::FASTMLR_ISA
