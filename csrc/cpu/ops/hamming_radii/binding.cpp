#include <climits>

#include "cpu/common/launch.h"
#include "cpu/ops/hamming_radii/plan.h"

namespace fastmlr {
namespace {

// Returns each set's distance to its k-th nearest other set.
void radii(const Call& call) {
  const int64_t n = call.length("offsets") - 1, member_count = call.length("members");
  launch(call, radii_kernel,
         {.n = n,
          .labels = call.integer("labels", 0, INT32_MAX),
          .k = call.integer("k", 1, n - 1),
          .member_count = member_count,
          .offsets = call.array<int64_t>("offsets", {n + 1}),
          .members = call.array<int64_t>("members", {member_count}),
          .radii = call.output<int32_t>({n})});
}

const Binding binding("hamming_radii", {"offsets", "members", "labels", "k"}, radii);

}  // namespace
}  // namespace fastmlr
