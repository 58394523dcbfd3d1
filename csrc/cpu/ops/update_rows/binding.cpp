#include <algorithm>
#include <functional>
#include <limits>

#include "cpu/common/launch.h"
#include "cpu/ops/update_rows/plan.h"

namespace fastmlr {
namespace {

// Changes `weight`, `squares` and `last_steps` in place.
void update_rows(const Call& call) {
  const Shape shape = call.shape("weight", 2, 2);
  const int64_t count = call.length("rows");
  if (count == 0) return;
  const int64_t* rows = call.array<int64_t>("rows", {count});
  call.require(rows[0] >= 0 && rows[count - 1] < shape[0] &&
                   std::adjacent_find(rows, rows + count, std::greater_equal{}) == rows + count,
               "rows must rise, and lie within weight");
  const auto number = [&](const char* name) { return static_cast<float>(call.number(name)); };
  launch(
      call, update_rows_kernel,
      {.count = count,
       .width = shape[1],
       .rows = rows,
       .gradient = call.floats("gradient", {count, shape[1]}),
       .weight = call.writable<float>("weight", shape),
       .squares = call.writable<float>("squares", shape),
       .last_steps = call.writable<int32_t>("last_steps", {shape[0]}),
       .step = static_cast<int32_t>(call.integer("step", 1, std::numeric_limits<int32_t>::max())),
       .memory = number("memory"),
       .decay = number("decay"),
       .rate = number("rate"),
       .epsilon = number("epsilon")});
}

const Binding binding("update_rows",
                      {"weight", "squares", "last_steps", "rows", "gradient", "step", "memory",
                       "decay", "rate", "epsilon"},
                      update_rows);

}  // namespace
}  // namespace fastmlr
