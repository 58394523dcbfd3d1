// SMACOF stress and its gradient for a handful of points, pair by pair in double precision. A large
// batch of these would otherwise spend its time in setting up tiles.
#include "cpu/common/rows.h"
#include "cpu/common/schedule.h"
#include "cpu/common/tile.h"
#include "cpu/ops/smacof_stress/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

void solve(const StressPlan& plan, int64_t problem) {
  const int64_t n = plan.n, m = plan.m;
  const bool weighted = plan.weighting == Weighting::given;
  const float* z = plan.z + problem * n * m;
  float* gradient =
      plan.gradient_mode == Gradient::wanted ? plan.gradient + problem * n * m : nullptr;
  float delta[kFewPoints * kFewPoints], weights[kFewPoints * kFewPoints];
  copy(shifted(plan.dissimilarity, problem, 0, 0), n, n, {delta, n});
  if (weighted) copy(shifted(plan.weights, problem, 0, 0), n, n, {weights, n});
  if (gradient) std::memset(gradient, 0, n * m * sizeof(float));

  double stress = 0;
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = i + 1; j < n; ++j) {
      const auto gap = [from = z + i * m, to = z + j * m](int64_t c) {
        return double{from[c]} - to[c];
      };
      const double distance =
          std::sqrt(sum_in_double(m, [&](int64_t c) { return gap(c) * gap(c); }));
      double force = 0;
      for (const int64_t at : {i * n + j, j * n + i}) {
        const double error = distance - delta[at], pull = weighted ? weights[at] * error : error;
        stress += pull * error, force += pull;
      }
      if (!gradient || distance == 0) continue;
      const double factor = 2 * force / distance;
#pragma omp simd
      for (int64_t c = 0; c < m; ++c) {
        const float step = static_cast<float>(factor * gap(c));
        gradient[i * m + c] += step, gradient[j * m + c] -= step;
      }
    }
  }
  plan.value[problem] = static_cast<float>(stress);
}

}  // namespace

void few_points_stress(const StressPlan& plan, Context& context) {
  if (context.sizing()) return;
  const double work = 16.0 * plan.batch * plan.n * plan.n * (plan.m + 32);
  Team{useful_threads(work, context.threads)}.run(
      plan.batch, [&](int64_t problem, int) { solve(plan, problem); });
}

}  // namespace fastmlr::FASTMLR_ISA
