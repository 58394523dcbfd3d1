#include <algorithm>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

#include "cpu/common/launch.h"
#include "cpu/ops/update_rows/plan.h"

namespace fastmlr {
namespace {

constexpr int64_t kMost = std::numeric_limits<int64_t>::max();

Matrix contiguous_matrix(const Call& call, const char* name, const Shape& shape) {
  const Matrix x = call.matrix(name, shape);
  call.require(x.dtype != Dtype::float64 && (shape[0] == 1 || x.row_stride == shape[1]) &&
                   (shape[1] == 1 || x.column_stride == 1),
               "weight and gradient must be contiguous, and float32, float16 or bfloat16");
  return x;
}

bool all_within(const int64_t* rows, int64_t count, int64_t height) {
  return std::all_of(rows, rows + count, [&](int64_t row) { return 0 <= row && row < height; });
}

bool rising(const int64_t* rows, int64_t count) {
  return std::adjacent_find(rows, rows + count, std::greater_equal{}) == rows + count;
}

// Returns the gradient's squared norm, which is NaN if a row lies outside [0, height). If the rows
// do not rise, the distinct ones and their float32 sums come before it. No `rows` are all rows.
void merge_rows(const Call& call) {
  const Shape shape = call.shape("gradient", 2, 2);
  const int64_t count = shape[0], height = call.integer("height", 1, kMost);
  const int64_t* rows = call.given("rows") ? call.array<int64_t>("rows", {count}) : nullptr;
  if (rows && !all_within(rows, count, height)) {
    return call.output_number(std::numeric_limits<double>::quiet_NaN());
  }
  double squared_norm = 0;
  MergeRowsPlan plan{.count = count,
                     .width = shape[1],
                     .gradient = contiguous_matrix(call, "gradient", shape),
                     .starts = nullptr,
                     .order = nullptr,
                     .merged = nullptr,
                     .squared_norm = &squared_norm};
  std::vector<int64_t> starts, order;
  if (rows && !rising(rows, count)) {
    order.resize(count);
    for (int64_t i = 0; i < count; ++i) order[i] = i;
    std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return rows[a] < rows[b]; });
    for (int64_t i = 0; i < count; ++i) {
      if (i == 0 || rows[order[i]] != rows[order[i - 1]]) starts.push_back(i);
    }
    plan.count = starts.size();
    int64_t* distinct = call.output<int64_t>({plan.count});
    for (int64_t i = 0; i < plan.count; ++i) distinct[i] = rows[order[starts[i]]];
    starts.push_back(count);
    plan.starts = starts.data(), plan.order = order.data();
    plan.merged = call.output<float>({plan.count, plan.width});
  }
  launch(call, merge_rows_kernel, plan);
  call.output_number(squared_norm);
}

// Changes `weight`, `means`, `squares`, `last_steps` and `step` in place.
void update_rows(const Call& call) {
  const Shape shape = call.shape("weight", 2, 2);
  const int64_t count = call.given("rows") ? call.length("rows") : shape[0];
  const int64_t* rows = call.given("rows") ? call.array<int64_t>("rows", {count}) : nullptr;
  call.require(!rows || (rising(rows, count) && all_within(rows, count, shape[0])),
               "rows must rise, and lie within weight");
  const Matrix weight = contiguous_matrix(call, "weight", shape);
  const Matrix gradient = contiguous_matrix(call, "gradient", {count, shape[1]});
  call.require(gradient.dtype == weight.dtype || gradient.dtype == Dtype::float32,
               "gradient must be float32, or of the weight's dtype");
  const bool adam = call.flag("adam");
  int64_t* step = call.writable<int64_t>("step", {});
  const UpdateRowsPlan plan{
      .rule = adam ? UpdateRule::adam : UpdateRule::adagrad,
      .count = count,
      .width = shape[1],
      .rows = rows,
      .gradient = gradient,
      .weight = const_cast<void*>(weight.data),
      .weight_dtype = weight.dtype,
      .means = call.given("means") ? call.writable<float>("means", shape) : nullptr,
      .squares = call.writable<float>("squares", adam ? shape : Shape{shape[0]}),
      .last_steps =
          call.given("last_steps") ? call.writable<int32_t>("last_steps", {shape[0]}) : nullptr,
      .step = *step + 1,
      .rate = call.number("rate"),
      .beta1 = call.number("beta1"),
      .beta2 = call.number("beta2"),
      .epsilon = call.number("epsilon"),
      .weight_decay = call.number("weight_decay"),
      .seed = static_cast<uint32_t>(call.integer("seed", 0, kMost))};
  launch(call, update_rows_kernel, plan);
  *step = plan.step;
}

const Binding merge_binding("merge_rows", {"rows", "gradient", "height"}, merge_rows);

const Binding update_binding("update_rows",
                             {"weight", "rows", "gradient", "means", "squares", "last_steps",
                              "step", "adam", "rate", "beta1", "beta2", "epsilon", "weight_decay",
                              "seed"},
                             update_rows);

// Uninitialised float32 [count]. On Linux a large one has pages of 2 MB, as all results do, so
// scattered rows of it seldom miss the TLB.
const Binding empty_floats("empty_floats", {"count"}, [](const Call& call) {
  call.output<float>({call.integer("count", 0, kMost)});
});

}  // namespace
}  // namespace fastmlr
