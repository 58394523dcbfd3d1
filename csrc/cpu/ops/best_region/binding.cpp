#include <climits>

#include "cpu/common/graph_indices.h"
#include "cpu/common/launch.h"
#include "cpu/ops/best_region/plan.h"

namespace fastmlr {
namespace {

RegionInputs read_inputs(const Call& call) {
  const Shape shape = call.shape("regions", 3, 3);
  const int64_t n = call.shape("labels", 2, 2)[0];
  call.require(shape[1] <= INT32_MAX, "regions must have fewer than 2^31 regions a photo");
  return {.batch = shape[0],
          .r = shape[1],
          .n = n,
          .d = shape[2],
          .temperature = call.given("temperature") ? call.number("temperature") : 0,
          .regions = call.floats("regions", shape),
          .labels = call.floats("labels", {n, shape[2]})};
}

// Returns the scores and the indices.
void forward(const Call& call) {
  const RegionInputs inputs = read_inputs(call);
  const Shape shape{inputs.batch, inputs.n};
  launch(call, best_region_kernel,
         {.inputs = inputs,
          .scores = call.output<float>(shape),
          .indices = call.output<int64_t>(shape)});
}

// Returns the gradients of the regions and of the labels.
void backward(const Call& call) {
  const RegionInputs in = read_inputs(call);
  const Gradient for_regions = gradient_mode(call, "with_regions");
  const Gradient for_labels = gradient_mode(call, "with_labels");
  const int64_t* indices = call.array<int64_t>("indices", {in.batch, in.n});
  call.require(all_below(indices, in.batch * in.n, in.r),
               "indices must lie in [0, r), got an index outside it");
  launch(call, region_gradient_kernel,
         {.inputs = in,
          .upstream = call.floats("upstream", {in.batch, in.n}),
          .indices = indices,
          .for_regions = for_regions,
          .for_labels = for_labels,
          .regions_gradient = gradient_output(call, for_regions, {in.batch, in.r, in.d}),
          .labels_gradient = gradient_output(call, for_labels, {in.n, in.d})});
}

const Binding forward_binding("best_region", {"regions", "labels", "temperature"}, forward);
const Binding backward_binding("best_region_backward",
                               {"upstream", "indices", "regions", "labels", "temperature",
                                "with_regions", "with_labels"},
                               backward);

}  // namespace
}  // namespace fastmlr
