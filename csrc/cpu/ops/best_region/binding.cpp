#include <climits>

#include "cpu/common/graph_indices.h"
#include "cpu/common/launch.h"
#include "cpu/ops/best_region/plan.h"

namespace fastmlr {
namespace {

// Contiguous bfloat16 is read in place if `may_stay`, and all else as float32.
Matrix rows_of(const Call& call, const char* name, const Shape& shape, bool may_stay) {
  const Matrix x = call.matrix(name, shape);
  const int64_t d = shape[-1];
  const bool is_contiguous = x.column_stride == 1 && x.row_stride == d &&
                             (shape.rank == 2 || x.batch_stride == shape[1] * d);
  if (may_stay && is_contiguous && x.dtype == Dtype::bfloat16) return x;
  return {call.floats(name, shape), Dtype::float32, 0, d, 1};
}

RegionInputs read_inputs(const Call& call, bool may_stay) {
  const Shape shape = call.shape("regions", 3, 3);
  const int64_t n = call.shape("labels", 2, 2)[0];
  call.require(shape[1] <= INT32_MAX, "regions must have fewer than 2^31 regions a photo");
  const bool in_pairs = call.flag("in_pairs") && shape[0] * shape[1] > kDirectRows;
  return {
      .batch = shape[0],
      .r = shape[1],
      .n = n,
      .d = shape[2],
      .temperature = call.given("temperature") ? call.number("temperature") : 0,
      .in_pairs = in_pairs,
      .has_exact_pairs = in_pairs && call.matrix("labels", {n, shape[2]}).dtype == Dtype::bfloat16,
      .regions = rows_of(call, "regions", shape, may_stay),
      .labels = rows_of(call, "labels", {n, shape[2]}, may_stay)};
}

// Returns the scores, the indices, and the table, which may be empty.
void forward(const Call& call) {
  const RegionInputs inputs = read_inputs(call, true);
  const Shape shape{inputs.batch, inputs.n};
  const int64_t kept = call.flag("with_table") * inputs.batch * inputs.r * inputs.n;
  float* scores = call.output<float>(shape);
  int64_t* indices = call.output<int64_t>(shape);
  float* table = call.output<float>(Shape{kept});
  launch(call, best_region_kernel, {inputs, scores, indices, kept ? table : nullptr});
}

// Returns the gradients of the regions and of the labels. Under competition, one that is for
// bfloat16 is in that type.
void backward(const Call& call) {
  const RegionInputs in = read_inputs(call, call.given("temperature"));
  const auto gradient = [&](const char* name, Gradient mode, const Shape& shape) {
    if (!in.temperature) return Output{gradient_output(call, mode, shape), Dtype::float32, in.d};
    return call.output_for(name, mode == Gradient::wanted ? shape : Shape{0});
  };
  const Gradient for_regions = gradient_mode(call, "with_regions");
  const Gradient for_labels = gradient_mode(call, "with_labels");
  const int64_t* indices = call.array<int64_t>("indices", {in.batch, in.n});
  call.require(all_below(indices, in.batch * in.n, in.r),
               "indices must lie in [0, r), got an index outside it");
  launch(call, region_gradient_kernel,
         {.inputs = in,
          .upstream = call.floats("upstream", {in.batch, in.n}),
          .indices = indices,
          .table =
              call.length("table") ? call.floats("table", Shape{in.batch * in.r * in.n}) : nullptr,
          .for_regions = for_regions,
          .for_labels = for_labels,
          .regions_gradient = gradient("regions", for_regions, {in.batch, in.r, in.d}),
          .labels_gradient = gradient("labels", for_labels, {in.n, in.d})});
}

const Binding forward_binding("best_region",
                              {"regions", "labels", "temperature", "with_table", "in_pairs"},
                              forward);
const Binding backward_binding("best_region_backward",
                               {"upstream", "indices", "table", "regions", "labels", "temperature",
                                "with_regions", "with_labels", "in_pairs"},
                               backward);

}  // namespace
}  // namespace fastmlr
