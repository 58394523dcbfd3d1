#include <algorithm>
#include <limits>

#include "cpu/common/launch.h"
#include "cpu/ops/linear_svm/plan.h"

namespace fastmlr {
namespace {

constexpr int64_t kMost = std::numeric_limits<int32_t>::max();

// `count` lists, whose members are below `limit`.
Lists read_lists(const Call& call, const char* offsets, const char* members, int64_t count,
                 int64_t limit) {
  const int64_t total = call.length(members);
  const Lists lists{call.array<int64_t>(offsets, {count + 1}),
                    call.array<int32_t>(members, {total})};
  call.require(lists.offsets[0] == 0 && lists.offsets[count] == total &&
                   std::is_sorted(lists.offsets, lists.offsets + count + 1),
               "offsets must rise from 0 to the number of entries");
  call.require(std::all_of(lists.members, lists.members + total,
                           [&](int32_t member) { return 0 <= member && member < limit; }),
               "an index is outside its matrix");
  return lists;
}

// Returns the plan's `counts`, `biases`, `kept` and `weights`. Without `offsets`, rows are dense.
void linear_svm(const Call& call) {
  const int64_t rows = call.shape("costs", 1, 1)[0], features = call.integer("features", 1, kMost);
  const int64_t labels = call.length("positive_offsets") - 1, stages = call.shape("ends", 1, 1)[0];
  const int64_t most = call.integer("most", 1, features);
  const int64_t* ends = call.array<int64_t>("ends", {stages});
  call.require(labels > 0 && rows <= kMost, "there must be a label, and fewer than 2³¹ rows");
  call.require(ends[0] >= 0 && ends[stages - 1] <= rows && std::is_sorted(ends, ends + stages),
               "ends must rise, and not pass the last row");
  const bool sparse = call.given("offsets");
  launch(call, linear_svm_kernel,
         {.rows = rows,
          .features = features,
          .labels = labels,
          .layout = sparse ? RowLayout::sparse : RowLayout::dense,
          .columns = sparse ? read_lists(call, "offsets", "columns", rows, features) : Lists{},
          .values =
              call.floats("values", sparse ? Shape{call.length("columns")} : Shape{rows, features}),
          .costs = call.floats("costs", {rows}),
          .positives = read_lists(call, "positive_offsets", "positive_rows", labels, rows),
          .listed = read_lists(call, "listed_offsets", "listed_rows", labels, rows),
          .listed_are = call.flag("lists_unknown") ? Listed::unknown : Listed::known,
          .stages = stages,
          .ends = ends,
          .intercept = static_cast<float>(call.number("intercept")),
          .tolerance = static_cast<float>(call.number("tolerance")),
          .rounds = call.array<int64_t>("rounds", {stages}),
          .revisits = call.integer("revisits", 0, kMost),
          .least = static_cast<float>(call.number("least")),
          .most = most,
          .counts = call.output<int32_t>({stages, labels}),
          .biases = call.output<float>({stages, labels}),
          .kept = call.output<int32_t>({stages, labels, most}),
          .weights = call.output<float>({stages, labels, most})});
}

const Binding binding("linear_svm",
                      {"offsets", "columns", "values", "features", "costs", "positive_offsets",
                       "positive_rows", "listed_offsets", "listed_rows", "lists_unknown", "ends",
                       "intercept", "tolerance", "rounds", "revisits", "least", "most"},
                      linear_svm);

}  // namespace
}  // namespace fastmlr
