#include "cpu/common/launch.h"
#include "cpu/ops/propagate/plan.h"

namespace fastmlr {
namespace {

Activation activation(const Call& call) {
  return call.given("slope") ? Activation::leaky : Activation::none;
}

float slope(const Call& call) {
  return call.given("slope") ? static_cast<float>(call.number("slope")) : 0;
}

Shape signs_shape(const Call& call, int64_t batch, int64_t n, int64_t d) {
  return call.given("slope") ? Shape{batch, (d + 31) / 32, n} : Shape{0};
}

// What both directions share. `features` is [n, d] or [batch, n, d], or [d, n] with labels_last.
PropagatePlan gather_plan(const Call& call, const char* features, Direction direction) {
  const bool labels_last = call.flag("labels_last");
  const Shape shape = call.shape(features, 2, labels_last ? 2 : 3);
  PropagatePlan plan{};
  plan.batch = shape.batch();
  plan.n = shape[labels_last ? -1 : -2];
  plan.d = shape[labels_last ? -2 : -1];
  plan.k = call.shape("values", 2, 2)[1];
  plan.direction = direction;
  plan.activation = activation(call);
  plan.layout = labels_last ? Layout::labels_last : Layout::labels_first;
  plan.values = call.floats("values", {plan.n, plan.k});
  plan.h = call.matrix(features, shape);
  if (labels_last) std::swap(plan.h.row_stride, plan.h.column_stride);
  plan.slope = slope(call);
  plan.out = call.output<float>(shape);
  return plan;
}

// Returns ρ(A·H) + R in float32, and the signs of A·H.
void propagate(const Call& call) {
  PropagatePlan plan = gather_plan(call, "h", Direction::forward);
  plan.indices = call.array<int64_t>("indices", {plan.n, plan.k});
  if (call.given("residual")) {
    call.require(plan.layout == Layout::labels_first, "labels_last takes no residual");
    plan.residual_mode = Residual::added;
    plan.residual = call.matrix("residual", call.shape("h", 2, 3));
  }
  plan.signs = call.output<SignWord>(signs_shape(call, plan.batch, plan.n, plan.d));
  launch(call, propagate_kernel, plan);
}

// Returns the float32 gradient of h.
void propagate_backward(const Call& call) {
  PropagatePlan plan = gather_plan(call, "upstream", Direction::backward);
  plan.transpose = {call.array<int64_t>("offsets", {plan.n + 1}),
                    call.array<int64_t>("edges", {plan.n * plan.k})};
  plan.signs = const_cast<SignWord*>(  // only the forward pass writes them
      call.array<SignWord>("signs", signs_shape(call, plan.batch, plan.n, plan.d)));
  launch(call, propagate_kernel, plan);
}

// Returns the float32 gradient of the graph's values.
void edge_gradient(const Call& call) {
  const Shape shape = call.shape("h", 2, 3);
  const int64_t n = shape[-2], d = shape[-1], k = call.shape("indices", 2, 2)[1];
  launch(call, edge_gradient_kernel,
         {.batch = shape.batch(),
          .n = n,
          .d = d,
          .k = k,
          .activation = activation(call),
          .indices = call.array<int64_t>("indices", {n, k}),
          .h = call.floats("h", shape),
          .upstream = call.matrix("upstream", shape),
          .slope = slope(call),
          .signs = call.array<SignWord>("signs", signs_shape(call, shape.batch(), n, d)),
          .gradient = call.output<float>({n, k})});
}

// Returns the offsets and the edges of a `Transpose`.
void transpose(const Call& call) {
  const Shape shape = call.shape("indices", 2, 2);
  const int64_t n = shape[0], k = shape[1];
  const int64_t* indices = call.array<int64_t>("indices", shape);
  int64_t* offsets = call.output<int64_t>({n + 1});
  int64_t* edges = call.output<int64_t>({n * k});
  call.without_gil([&] { transpose_graph(indices, n, k, offsets, edges); });
}

const Binding bindings[] = {
    {"propagate", {"indices", "values", "h", "residual", "slope", "labels_last"}, propagate},
    {"propagate_backward",
     {"offsets", "edges", "values", "upstream", "slope", "signs", "labels_last"},
     propagate_backward},
    {"edge_gradient", {"indices", "h", "upstream", "slope", "signs"}, edge_gradient},
    {"transpose", {"indices"}, transpose}};

}  // namespace
}  // namespace fastmlr
