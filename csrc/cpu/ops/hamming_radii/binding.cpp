#include "cpu/common/launch.h"
#include "cpu/ops/hamming_radii/plan.h"

namespace fastmlr {
namespace {

// Returns each column's distance to its k-th nearest other column.
void radii(const Call& call) {
  const Shape shape = call.shape("bits", 2, 2);
  const int64_t n = shape[1];
  launch(call, radii_kernel,
         {.n = n,
          .words = shape[0],
          .k = call.integer("k", 1, n - 1),
          .bits = call.array<uint64_t>("bits", shape),
          .radii = call.output<int32_t>({n})});
}

const Binding binding("hamming_radii", {"bits", "k"}, radii);

}  // namespace
}  // namespace fastmlr
