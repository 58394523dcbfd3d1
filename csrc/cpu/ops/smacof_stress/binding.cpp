#include "common/pairs.h"
#include "cpu/common/launch.h"
#include "cpu/ops/smacof_stress/plan.h"

namespace fastmlr {
namespace {

// Returns the value and its gradient.
void stress(const Call& call) {
  const Shape points = call.shape("z", 2, 3);
  const bool weighted = call.given("weights");
  const Gradient mode = gradient_mode(call, "with_gradient");
  const StressPlan plan{.batch = points.batch(),
                        .n = points[-2],
                        .m = points[-1],
                        .weighting = weighted ? Weighting::given : Weighting::uniform,
                        .gradient_mode = mode,
                        .z = call.floats("z", points),
                        .dissimilarity = pair_matrix(call, "dissimilarity", points),
                        .weights = weighted ? pair_matrix(call, "weights", points) : Matrix{},
                        .value = call.output<float>(points.batch_shape()),
                        .gradient = gradient_output(call, mode, points)};
  // From six points on, the other kernels catch up at the widths that suit them best.
  const bool few_points =
      plan.n < 6 || (plan.n <= kFewPoints && kFewDimensions < plan.m && plan.m < 256);
  if (few_points) return launch(call, few_points_stress_kernel, plan);
  launch(call, plan.m <= kFewDimensions ? few_dimensions_stress_kernel : tiled_stress_kernel, plan);
}

const Binding binding("smacof_stress", {"z", "dissimilarity", "weights", "with_gradient"}, stress);

}  // namespace
}  // namespace fastmlr
