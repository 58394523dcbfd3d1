#include "cpu/common/launch.h"
#include "cpu/ops/label_loss/arguments.h"

namespace fastmlr {
namespace {

// Returns the loss, and its gradient for the logits.
void label_loss(const Call& call) {
  const Shape shape = call.shape("logits", 2, 2);
  const auto reduction = static_cast<Reduction>(call.integer("reduction", 0, 2));
  const Gradient mode = gradient_mode(call, "with_gradient");
  launch(call, label_loss_kernel,
         {.rows = shape[0],
          .labels = shape[1],
          .logits = call.matrix("logits", shape),
          .targets = read_labels(call, "targets", shape[0], shape[1], shape[1]),
          .known = read_labels(call, "known", shape[0], shape[1], shape[1]),
          .rule = read_rule(call),
          .reduction = reduction,
          .gradient_mode = mode,
          .value = call.output<float>(reduction == Reduction::none ? shape : Shape{}),
          .gradient = gradient_output(call, mode, shape)});
}

const Binding binding("label_loss",
                      {"logits", FASTMLR_LABELS("targets"), FASTMLR_LABELS("known"), FASTMLR_RULE,
                       "reduction", "with_gradient"},
                      label_loss);

}  // namespace
}  // namespace fastmlr
