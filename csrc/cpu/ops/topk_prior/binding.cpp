#include "cpu/common/launch.h"
#include "cpu/ops/topk_prior/plan.h"

namespace fastmlr {
namespace {

RowWeights row_weights(const Call& call) {
  if (!call.given("tau")) return {RowWeights::Form::shares, call.number("s"), 1};
  return {RowWeights::Form::softmax, call.number("s"), call.number("tau")};
}

// Returns the values, the indices and the kept similarities.
void prior(const Call& call) {
  const Shape shape = call.shape("source", 2, 2);
  const int64_t n = shape[0], k = call.integer("k", 1, n);
  const bool given = call.flag("precomputed");
  call.require(n <= INT32_MAX, "source must have fewer than 2^31 rows");
  launch(call, prior_kernel,
         {.n = n,
          .d = shape[1],
          .k = k,
          .source = given ? Source::similarity : Source::embeddings,
          .weights = row_weights(call),
          .embeddings = given ? nullptr : call.floats("source", shape),
          .similarity = given ? call.matrix("source", {n, n}) : Matrix{},
          .values = call.output<float>({n, k}),
          .indices = call.output<int64_t>({n, k}),
          .kept = call.output<float>({n, k})});
}

// Returns the gradient of the embeddings or, without them, of the kept similarities.
void prior_backward(const Call& call) {
  const Shape slots = call.shape("kept", 2, 2);
  const bool embedded = call.given("embeddings");
  const int64_t n = slots[0], d = embedded ? call.shape("embeddings", 2, 2)[1] : 0;
  call.require(n <= INT32_MAX, "kept must have fewer than 2^31 rows");
  launch(call, prior_backward_kernel,
         {.n = n,
          .d = d,
          .k = slots[1],
          .source = embedded ? Source::embeddings : Source::similarity,
          .weights = row_weights(call),
          .upstream = call.floats("upstream", slots),
          .kept = call.array<float>("kept", slots),
          .indices = call.array<int64_t>("indices", slots),
          .embeddings = embedded ? call.floats("embeddings", {n, d}) : nullptr,
          .gradient = call.output<float>(embedded ? Shape{n, d} : slots)});
}

const Binding forward("topk_prior", {"source", "k", "s", "tau", "precomputed"}, prior),
    backward("topk_prior_backward", {"upstream", "kept", "indices", "embeddings", "s", "tau"},
             prior_backward);

}  // namespace
}  // namespace fastmlr
