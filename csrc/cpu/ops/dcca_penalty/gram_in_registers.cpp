// The DCCA penalty where the smaller Gram matrix is a few numbers, which stay in registers. Tiles
// would be nearly all padding. T and R are as in tiled.cpp.
#include "cpu/common/schedule.h"
#include "cpu/ops/dcca_penalty/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

// One side's part of the penalty, with half of ‖P - E‖². Writes its gradient if that is wanted.
template <int size, bool tall>
double side_penalty(const DccaPlan& plan, int64_t problem, int side) {
  const int64_t depth = tall ? plan.n : plan.m, offset = problem * depth * size;
  const auto at = [=](int64_t p, int c) { return tall ? p * size + c : c * depth + p; };  // T[p, c]
  const float *own = plan.sides[side] + offset, *other = plan.sides[1 - side] + offset;
  double r[size][size] = {}, gaps[size] = {};
  for (int64_t p = 0; p < depth; p = opaque(p) + 1) {  // vectorised, sums in order are slower
    for (int i = 0; i < size; ++i) {
      const double x = own[at(p, i)], gap = x - other[at(p, i)];
      gaps[i] += gap * gap;
      for (int j = 0; j <= i; ++j) r[i][j] += x * own[at(p, j)];
    }
  }
  double penalty = 0;
  float scaled[size][size];  // 4 α R
  for (int i = 0; i < size; ++i) {
    r[i][i] -= 1;
    penalty += gaps[i] / 2;
    for (int j = 0; j <= i; ++j) {
      penalty += (i == j ? 1 : 2) * plan.alpha * r[i][j] * r[i][j];
      scaled[i][j] = scaled[j][i] = static_cast<float>(4 * plan.alpha * r[i][j]);
    }
  }
  if (plan.gradient_modes[side] == Gradient::skipped) return penalty;
  float* gradient = plan.gradients[side] + offset;
#pragma omp simd
  for (int64_t p = 0; p < depth; ++p) {
    for (int i = 0; i < size; ++i) {
      float total = 2 * (own[at(p, i)] - other[at(p, i)]);
      for (int j = 0; j < size; ++j) total += scaled[i][j] * own[at(p, j)];
      gradient[at(p, i)] = total;
    }
  }
  return penalty;
}

}  // namespace

void register_dcca(const DccaPlan& plan, Context& context) {
  const int64_t n = plan.n, m = plan.m, size = smaller(n, m);
  double* penalties = reserve<double>(context, 2 * plan.batch);
  if (context.sizing()) return;

  double (*run)(const DccaPlan&, int64_t, int) = nullptr;
  with_constant<kMostInRegisters>(size, [&](auto constant) {
    run = n >= m ? side_penalty<constant(), true> : side_penalty<constant(), false>;
  });
  const Team team{useful_threads(64.0 * plan.batch * (n * m + 16), context.threads)};
  team.run(2 * plan.batch,
           [&](int64_t task, int) { penalties[task] = run(plan, task / 2, task % 2); });
  for (int64_t problem = 0; problem < plan.batch; ++problem) {
    plan.value[problem] = static_cast<float>(penalties[2 * problem] + penalties[2 * problem + 1] +
                                             plan.penalty_past_the_rank());
  }
}

}  // namespace fastmlr::FASTMLR_ISA
