#include "common/pairs.h"
#include "cuda/common/run.h"
#include "cuda/ops/smacof_stress/job.h"

namespace fastmlr::gpu {
namespace {

Stress read_inputs(const Call& call, const Shape& points) {
  return {.batch = points.batch(),
          .n = points[-2],
          .m = points[-1],
          .z = call.matrix("z", points),
          .dissimilarity = pair_matrix(call, "dissimilarity", points),
          .weights = call.given("weights") ? pair_matrix(call, "weights", points) : Matrix{},
          .value = nullptr,
          .gradient = nullptr};
}

// Returns the value and its gradient.
void run_stress(const Call& call) {
  const Shape points = call.shape("z", 2, 3);
  Stress job = read_inputs(call, points);
  job.value = call.output<float>(points.batch_shape());
  job.gradient = gradient_output(call, "with_gradient", points);
  run(call, stress, job);
}

// Returns each row's part of the value.
void run_pulls(const Call& call) {
  const Shape points = call.shape("z", 2, 3);
  const int64_t batch = points.batch(), n = points[-2], rows = call.shape("products", 2, 3)[-2];
  const bool batched = points.rank == 3;
  run(call, pulls,
      {.stress = read_inputs(call, points),
       .first = call.integer("first", 0, n - rows),
       .rows = rows,
       .norms = call.array<double>("norms", batched ? Shape{batch, n} : Shape{n}),
       .products =
           call.writable<double>("products", batched ? Shape{batch, rows, n} : Shape{rows, n}),
       .terms = call.output<double>(batched ? Shape{batch, rows} : Shape{rows})});
}

const Binding pulls_binding("stress_pulls",
                            {"stream", "processors", "allow_tf32", "z", "dissimilarity", "weights",
                             "norms", "first", "products"},
                            run_pulls);
const Binding binding("smacof_stress",
                      {"stream", "processors", "allow_tf32", "z", "dissimilarity", "weights",
                       "with_gradient"},
                      run_stress);

}  // namespace
}  // namespace fastmlr::gpu
