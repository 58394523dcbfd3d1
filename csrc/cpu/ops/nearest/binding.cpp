#include "cpu/common/launch.h"
#include "cpu/ops/nearest/plan.h"

namespace fastmlr {
namespace {

// Returns distances and indices.
void nearest(const Call& call) {
  const Shape queries = call.shape("queries", 2, 2);
  const int64_t count = queries[0], d = queries[1], n = call.shape("codebook", 2, 2)[0];
  const int64_t k = call.integer("k", 1, n);
  call.require(n <= INT32_MAX, "codebook must have fewer than 2^31 rows");
  launch(call, nearest_kernel,
         {.query_count = count,
          .n = n,
          .d = d,
          .k = k,
          .metric = call.flag("cosine") ? Metric::cosine : Metric::euclidean,
          .queries = call.floats("queries", queries),
          .codebook = call.floats("codebook", {n, d}),
          .distances = call.output<float>({count, k}),
          .indices = call.output<int64_t>({count, k})});
}

const Binding binding("nearest", {"queries", "codebook", "k", "cosine"}, nearest);

}  // namespace
}  // namespace fastmlr
