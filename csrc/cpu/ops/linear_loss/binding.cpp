#include "cpu/common/launch.h"
#include "cpu/ops/label_loss/arguments.h"
#include "cpu/ops/linear_loss/plan.h"

namespace fastmlr {
namespace {

// Returns the loss, and its gradients for `hidden`, `weight` and `bias`. With a `buffer`, the
// weight's is added to that, and an empty tensor stands in its place.
void linear_loss(const Call& call) {
  const Shape shape = call.shape("hidden", 2, 2);
  const int64_t rows = shape[0], d = shape[1], labels = call.shape("weight", 2, 2)[0];
  const auto optional = [&](const char* name, int64_t length) {
    return call.given(name) ? call.floats(name, {length}) : nullptr;
  };
  const Gradient for_hidden = gradient_mode(call, "with_hidden");
  const Gradient for_weight = gradient_mode(call, "with_weight");
  const Gradient for_bias = gradient_mode(call, "with_bias");
  LinearLossPlan plan{.rows = rows,
                      .labels = labels,
                      .d = d,
                      .hidden = call.matrix("hidden", shape),
                      .weight = call.matrix("weight", {labels, d}),
                      .bias = optional("bias", labels),
                      .positive_weight = optional("pos_weight", labels),
                      .class_weight = optional("class_weight", labels),
                      .row_weight = optional("row_weight", rows),
                      .targets = read_labels(call, "targets", rows, labels),
                      .known = read_labels(call, "known", rows, labels),
                      .rule = read_rule(call),
                      .reduction = static_cast<Reduction>(call.integer("reduction", 1, 2)),
                      .skipping_share = static_cast<float>(call.number("skipping_share")),
                      .hidden_mode = for_hidden,
                      .bias_mode = for_bias,
                      .weight_mode = for_weight == Gradient::wanted ? WeightGradient::written
                                                                    : WeightGradient::skipped,
                      .value = call.output<float>({}),
                      .hidden_gradient = gradient_output(call, for_hidden, shape),
                      .weight_gradient = gradient_output(call, for_weight, {labels, d}),
                      .bias_gradient = gradient_output(call, for_bias, {labels})};
  if (call.given("buffer")) {
    call.require(for_weight == Gradient::skipped, "with_weight must be false beside a buffer");
    plan.weight_mode = WeightGradient::added;
    plan.weight_gradient = call.writable<float>("buffer", {labels, d});
  }
  launch(call, linear_loss_kernel, plan);
}

const Binding binding("linear_loss",
                      {"hidden", "weight", "bias", "pos_weight", "class_weight", "row_weight",
                       FASTMLR_LABELS("targets"), FASTMLR_LABELS("known"), FASTMLR_RULE,
                       "reduction", "skipping_share", "with_hidden", "with_weight", "with_bias",
                       "buffer"},
                      linear_loss);

}  // namespace
}  // namespace fastmlr
