// The pass over a gradient before any weight changes: it sums the rows that repeat, and takes the
// norm, which is finite only if every element is.
#include "cpu/common/exp_log.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/update_rows/elements.h"
#include "cpu/ops/update_rows/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kTaskElements = 16384;

void sum_repeats(const MergeRowsPlan& plan, int64_t row) {
  float* merged = plan.merged + row * plan.width;
  for (int64_t turn = plan.starts[row]; turn < plan.starts[row + 1]; ++turn) {
    const int64_t first = plan.order[turn] * plan.width;
    const bool adding = turn > plan.starts[row];
    for_elements(plan.width, [&](auto elements, int64_t column) {
      const auto x = elements.read(plan.gradient.data, first + column, plan.gradient.dtype);
      elements.write(merged, column, adding ? x + elements.read(merged, column) : x);
    });
  }
}

}  // namespace

void merge_rows(const MergeRowsPlan& plan, Context& context) {
  const int64_t width = plan.width, step = ceil_div(kTaskElements, width);
  const int64_t tasks = ceil_div(plan.count, step);
  double* partial_sums = reserve<double>(context, tasks);
  if (context.sizing()) return;
  const Team team{useful_threads(2. * plan.count * width, context.threads)};
  team.run_ranges(plan.count, step, [&](int64_t begin, int64_t end, int) {
    [[maybe_unused]] const FlushTinyNumbers flush;
    for (int64_t row = begin; plan.merged && row < end; ++row) sum_repeats(plan, row);
    const Matrix sums = plan.merged ? Matrix{plan.merged} : plan.gradient;
    partial_sums[begin / step] =
        sum_of_squares(sums.data, sums.dtype, begin * width, (end - begin) * width);
  });
  for (int64_t task = 0; task < tasks; ++task) *plan.squared_norm += partial_sums[task];
}

}  // namespace fastmlr::FASTMLR_ISA
