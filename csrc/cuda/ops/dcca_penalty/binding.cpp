#include "cuda/common/run.h"
#include "cuda/ops/dcca_penalty/job.h"

namespace fastmlr::gpu {
namespace {

// Returns the value, and its gradients for P and E.
void run_dcca(const Call& call) {
  const Shape shape = call.shape("p", 2, 3);
  run(call, dcca,
      {.batch = shape.batch(),
       .n = shape[-2],
       .m = shape[-1],
       .alpha = call.number("alpha"),
       .sides = {call.matrix("p", shape), call.matrix("e", shape)},
       .value = call.output<float>(shape.batch_shape()),
       .gradients = {gradient_output(call, "with_p", shape),
                     gradient_output(call, "with_e", shape)}});
}

const Binding binding("dcca_penalty",
                      {"stream", "processors", "allow_tf32", "p", "e", "alpha", "with_p", "with_e"},
                      run_dcca);

}  // namespace
}  // namespace fastmlr::gpu
