#include "common/pairs.h"
#include "cuda/common/run.h"
#include "cuda/ops/smacof_stress/job.h"

namespace fastmlr::gpu {
namespace {

// Returns the value and its gradient.
void run_stress(const Call& call) {
  const Shape points = call.shape("z", 2, 3);
  run(call, stress,
      {.batch = points.batch(),
       .n = points[-2],
       .m = points[-1],
       .z = call.matrix("z", points),
       .dissimilarity = pair_matrix(call, "dissimilarity", points),
       .weights = call.given("weights") ? pair_matrix(call, "weights", points) : Matrix{},
       .value = call.output<float>(points.batch_shape()),
       .gradient = gradient_output(call, "with_gradient", points)});
}

const Binding binding("smacof_stress",
                      {"stream", "processors", "allow_tf32", "z", "dissimilarity", "weights",
                       "with_gradient"},
                      run_stress);

}  // namespace
}  // namespace fastmlr::gpu
