#include <climits>

#include "cpu/common/launch.h"
#include "cpu/ops/cooccurrence_prior/plan.h"

namespace fastmlr {
namespace {

// Takes `Y` [rows, n], or else the list of its positives. Returns the graph's values and indices.
void cooccurrence_prior(const Call& call) {
  CooccurrencePlan plan{};
  plan.rows = call.integer("rows", 1, INT32_MAX);
  plan.n = call.integer("n", 1, INT32_MAX);
  plan.k = call.integer("k", 1, plan.n);
  plan.weights = {RowWeights::Form::shares, call.number("s"), 1};
  if (call.given("tau"))
    plan.weights = {RowWeights::Form::softmax, plan.weights.s, call.number("tau")};
  plan.form = call.given("Y") ? LabelForm::dense : LabelForm::listed;
  if (plan.form == LabelForm::dense) {
    plan.labels = call.matrix("Y", {plan.rows, plan.n});
  } else {
    plan.positives = call.length("positive_rows");
    plan.positive_rows = call.array<int64_t>("positive_rows", {plan.positives});
    plan.positive_labels = call.array<int64_t>("positive_labels", {plan.positives});
  }
  plan.values = call.output<float>({plan.n, plan.k});
  plan.indices = call.output<int64_t>({plan.n, plan.k});
  launch(call, cooccurrence_prior_kernel, plan);
}

const Binding binding{"cooccurrence_prior",
                      {"Y", "positive_rows", "positive_labels", "rows", "n", "k", "s", "tau"},
                      cooccurrence_prior};

}  // namespace
}  // namespace fastmlr
