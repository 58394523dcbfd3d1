// The arguments that the bindings of label_loss and linear_loss share.
#pragma once

#include <string>

#include "common/call.h"
#include "cpu/ops/label_loss/plan.h"

// A binding's parameters for `read_labels` and for `read_rule`.
#define FASTMLR_LABELS(name) name, name "_form", name "_offsets", name "_columns", name "_inverted"
#define FASTMLR_RULE \
  "kind", "smoothing", "margin", "gamma", "negative_gamma", "clip", "threshold", "hill_weight"

namespace fastmlr {

// A dense matrix has `count` columns. A sparse one has `all`, of which a sample is `chosen`.
inline Labels read_labels(const Call& call, const std::string& name, int64_t rows, int64_t count,
                          int64_t all, const int64_t* chosen = nullptr) {
  using enum Labels::Form;
  const auto form = static_cast<Labels::Form>(call.integer((name + "_form").c_str(), 0, 3));
  Labels labels{.form = form, .count = count, .chosen = chosen};
  if (form == floats) labels.floats = call.matrix(name.c_str(), {rows, count});
  if (form == bytes) labels.bytes = call.array<uint8_t>(name.c_str(), {rows, count});
  if (form != sparse) return labels;

  const int64_t entries = call.length(name.c_str());
  labels.values = call.array<float>(name.c_str(), {entries});
  labels.offsets = call.array<int64_t>((name + "_offsets").c_str(), {rows + 1});
  labels.columns = call.array<int64_t>((name + "_columns").c_str(), {entries});
  labels.background = call.flag((name + "_inverted").c_str());
  bool valid = labels.offsets[0] == 0 && labels.offsets[rows] == entries;
  for (int64_t i = 0; i < rows; ++i) valid &= labels.offsets[i] <= labels.offsets[i + 1];
  for (int64_t i = 0; valid && i < rows; ++i) {
    for (int64_t at = labels.offsets[i], previous = -1; at < labels.offsets[i + 1]; ++at) {
      valid &= previous <= labels.columns[at] && labels.columns[at] < all;
      previous = labels.columns[at];
    }
  }
  const std::string limits = " must hold label indices below " + std::to_string(all) + ", or -1";
  call.require(valid, (name + limits).c_str());
  return labels;
}

inline LossRule read_rule(const Call& call) {
  const auto number = [&](const char* name) { return static_cast<float>(call.number(name)); };
  return {.kind = static_cast<LossRule::Kind>(call.integer("kind", 0, 5)),
          .smoothing = number("smoothing"),
          .margin = number("margin"),
          .gamma = number("gamma"),
          .negative_gamma = number("negative_gamma"),
          .clip = number("clip"),
          .threshold = number("threshold"),
          .hill_weight = number("hill_weight")};
}

}  // namespace fastmlr
