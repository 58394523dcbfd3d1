// The loss of single entries and its slope, a vector at a time, for label_loss and linear_loss.
#pragma once

#include "cpu/common/exp_log.h"
#include "cpu/common/tile.h"
#include "cpu/ops/label_loss/plan.h"

namespace fastmlr::FASTMLR_ISA {

// A block of entries: `rows` × `labels` of them, from (first_row, first_label).
struct Block {
  int64_t first_row, rows, first_label, labels;
};
enum class Layout { by_row, by_label };  // which of the two a tile's rows are

// Writes a block of `source` as floats, and zeros to the end of each tile row's last vector.
void unpack(const Labels& source, Block block, Layout layout, Tile to);

struct Term {
  Vec loss, slope;
};

template <LossRule::Kind kind>
class Entries {
  using enum LossRule::Kind;

 public:
  Entries(const LossRule& rule, const Labels& known)
      : rule_(rule),
        has_known_(known.form != Labels::Form::absent),
        is_plain_(!has_known_ && rule.smoothing == 0),
        power_(rule.gamma),
        negative_power_(rule.negative_gamma),
        cut_(logit(kind == asl ? rule.clip : rule.threshold)) {}

  // `targets` are clamped to [0, 1]. `known` is read only if the plan has such labels.
  FASTMLR_INLINE Term operator()(Vec x, Vec targets, const float* known,
                                 Vec positive_weight) const {
    constexpr bool ignores_unknown = kind == bce || kind == asl || kind == squared_hinge;
    // With many labels, most vectors hold only plain negatives.
    if (is_plain_ && !to_bits(targets != 0)) return negative(x, kind == splc ? Mask{} : ~Mask{});
    Vec t = targets < 0 ? Vec{} : targets > 1 ? splat(1) : targets;
    Mask is_known = kind == splc ? t > 0 : ~Mask{};
    if (has_known_) is_known = load(known) > 0, t = keep(is_known, t);
    t = rule_.smoothing + (1 - 2 * rule_.smoothing) * t;

    Term term = negative(x, is_known);
    if (to_bits(t != 0)) {
      const Term other = positive(x);
      const auto mix = [&](Vec if_positive, Vec if_negative) {  // 0 · ∞ must stay 0
        return keep(t != 0, positive_weight * t * if_positive) +
               keep(t != 1, (1 - t) * if_negative);
      };
      term = {mix(other.loss, term.loss), mix(other.slope, term.slope)};
    }
    if (ignores_unknown && has_known_)
      return {keep(is_known, term.loss), keep(is_known, term.slope)};
    return term;
  }

 private:
  static float logit(double p) { return static_cast<float>(std::log(p) - std::log1p(-p)); }

  FASTMLR_INLINE static Vec rectify(Vec x) { return x <= 0 ? Vec{} : x; }

  // −(1 − p)^γ log p
  FASTMLR_INLINE Term focal(Vec x) const {
    const Sigmoid s(x);
    const Vec weight = power_(s.q);
    return {-weight * s.log_p, weight * (rule_.gamma * s.p * s.log_p - s.q)};
  }

  FASTMLR_INLINE Term positive(Vec x) const {
    if constexpr (kind == hill || kind == splc) return focal(x - rule_.margin);
    if constexpr (kind == squared_hinge)
      return {rectify(1 - x) * rectify(1 - x), -2 * rectify(1 - x)};
    const Sigmoid s(x);
    const Vec weight = kind == asl ? power_(s.q) : splat(1);
    return {-weight * s.log_p, -weight * s.q};
  }

  FASTMLR_INLINE Term negative(Vec x, Mask is_known) const {
    if constexpr (kind == squared_hinge)
      return {rectify(1 + x) * rectify(1 + x), 2 * rectify(1 + x)};
    if constexpr (kind == splc) {
      const Mask relabelled = ~is_known & (x > cut_);
      const Term term = focal(relabelled ? x : -x);
      return {term.loss, relabelled ? term.slope : -term.slope};
    }
    const Mask clipped = x <= cut_;
    if (kind == asl && !to_bits(~clipped)) return {Vec{}, Vec{}};
    const Sigmoid s(x);
    if constexpr (kind == hill) {
      const float weight = rule_.hill_weight;  // 1 − q stands for p where that would cancel
      return {(weight - 1 + s.q) * s.p * s.p, (2 * weight - 3 + 3 * s.q) * s.p * s.p * s.q};
    }
    if constexpr (kind == asl) {
      const Vec weight = keep(~clipped, negative_power_(rectify(s.p - rule_.clip)));
      if (rule_.clip == 0) return {-weight * s.log_q, weight * s.p};
      const Vec absent = s.q + rule_.clip;
      return {-weight * logarithm(absent), weight * s.p * s.q / absent};
    }
    return {-s.log_q, s.p};
  }

  LossRule rule_;
  bool has_known_, is_plain_;
  Power power_, negative_power_;
  float cut_;  // the logit of ASL's clip, or of SPLC's threshold
};

// Calls body(entries), with the kind of loss as a compile-time constant.
template <typename Body>
FASTMLR_INLINE void with_entries(const LossRule& rule, const Labels& known, const Body& body) {
  using enum LossRule::Kind;
  switch (rule.kind) {
    case bce:
      return body(Entries<bce>(rule, known));
    case lsan:
      return body(Entries<lsan>(rule, known));
    case asl:
      return body(Entries<asl>(rule, known));
    case squared_hinge:
      return body(Entries<squared_hinge>(rule, known));
    case hill:
      return body(Entries<hill>(rule, known));
    case splc:
      return body(Entries<splc>(rule, known));
  }
}

}  // namespace fastmlr::FASTMLR_ISA
