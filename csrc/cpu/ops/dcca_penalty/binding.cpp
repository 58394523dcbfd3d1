#include "cpu/common/launch.h"
#include "cpu/ops/dcca_penalty/plan.h"

namespace fastmlr {
namespace {

// Returns the value, and its gradients for P and E.
void dcca(const Call& call) {
  const Shape shape = call.shape("p", 2, 3);
  const Gradient for_p = gradient_mode(call, "with_p"), for_e = gradient_mode(call, "with_e");
  // The in_registers kernel has two tasks a problem, which is too few where a long one has many
  // threads.
  const bool few_tasks = shape[-2] * shape[-1] > 1 << 16 && call.threads() > 4 * shape.batch();
  const bool in_registers =
      (shape[-2] <= kMostInRegisters || shape[-1] <= kMostInRegisters) && !few_tasks;
  launch(call, in_registers ? register_dcca_kernel : tiled_dcca_kernel,
         {.batch = shape.batch(),
          .n = shape[-2],
          .m = shape[-1],
          .alpha = call.number("alpha"),
          .gradient_modes = {for_p, for_e},
          .sides = {call.floats("p", shape), call.floats("e", shape)},
          .value = call.output<float>(shape.batch_shape()),
          .gradients = {gradient_output(call, for_p, shape), gradient_output(call, for_e, shape)}});
}

const Binding binding("dcca_penalty", {"p", "e", "alpha", "with_p", "with_e"}, dcca);

}  // namespace
}  // namespace fastmlr
