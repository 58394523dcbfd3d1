// One linear SVM for each label, by dual coordinate descent (Hsieh et al., 2008).
//
// With the margin f = w·x + b·intercept − 1, it minimises (‖w‖² + b²) / 2 + Σ C·max(0, 1 ∓ f)².
// The −1 lets w = 0 satisfy every negative, so a rare label only ever moves for a few rows. Each
// lane of a vector is a label, so one reading of a row serves them all.
#include <algorithm>

#include "cpu/common/schedule.h"
#include "cpu/ops/linear_svm/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kAhead = 4;  // rows

struct Weight {
  int32_t feature;
  float value;
};

// Bit l speaks of the label in lane l.
struct RowLabels {
  uint16_t positive, negative;
};

// The models of one vector of labels, and the memory that they are solved in.
template <RowLayout layout>
struct Solver {
  const LinearSvmPlan& plan;
  const float* curvatures;  // [rows]
  Vec* weights;             // [features]
  Vec* duals;               // [rows], negative for a negative
  RowLabels* labels;        // [rows]
  int32_t* moving;          // [rows]
  Weight* candidates;       // [features]
  Vec bias = {};
  uint64_t random = 1;

  // Starts from w = 0, on the labels from `first`.
  void start(int64_t first, int lanes) {
    std::fill_n(weights, plan.features, Vec{});
    std::fill_n(duals, plan.rows, Vec{});
    const uint16_t unlisted = plan.listed_are == Listed::unknown ? (1 << lanes) - 1 : 0;
    std::fill_n(labels, plan.rows, RowLabels{0, unlisted});
    for (int lane = 0; lane < lanes; ++lane) {
      const auto each = [&](Lists lists, auto body) {
        for (int64_t at = lists.offsets[first + lane]; at < lists.offsets[first + lane + 1]; ++at) {
          body(labels[lists.members[at]]);
        }
      };
      each(plan.listed, [&](RowLabels& row) { row.negative ^= 1 << lane; });
      each(plan.positives, [&](RowLabels& row) {
        row.positive |= 1 << lane;
        row.negative &= ~(1 << lane);
      });
    }
  }

  // Carries on from a solution for the rows before `begin` to one for those before `end`.
  void solve(int64_t begin, int64_t end, int64_t rounds) {
    for (int64_t round = 0; round < rounds; ++round) {
      // Positives are few and move furthest, so the others do best to see them settled.
      int64_t count = 0;
      for (int64_t row = 0; row < end; ++row) {
        moving[count] = row;
        count += labels[row].positive != 0;
      }
      revisit(count);
      // In order, as memory is then read in order. New rows go first.
      count = 0;
      for (int64_t i = 0; i < end; ++i) {
        const int64_t row = i + begin < end ? i + begin : i + begin - end;
        if (visit(row)) moving[count++] = row;
      }
      if (count == 0) return;
      for (int64_t pass = 0; pass < plan.revisits && count; ++pass) count = revisit(count);
    }
  }

  // Writes lane's largest weights into place `slot` of the results.
  void keep_largest(int lane, int64_t slot, int64_t nonzero) {
    int64_t count = 0;
    for (int64_t i = 0; i < nonzero; ++i) {
      const float value = weights[moving[i]][lane];
      candidates[count] = {moving[i], value};
      count += std::abs(value) > plan.least;
    }
    if (count > plan.most) {
      std::nth_element(candidates, candidates + plan.most, candidates + count,
                       [](Weight a, Weight b) { return std::abs(a.value) > std::abs(b.value); });
      count = plan.most;
    }
    plan.counts[slot] = count;
    plan.biases[slot] = bias[lane] * plan.intercept - 1;
    for (int64_t i = 0; i < count; ++i) {
      plan.kept[slot * plan.most + i] = candidates[i].feature;
      plan.weights[slot * plan.most + i] = candidates[i].value;
    }
  }

  // Lists in `moving` the features that any lane may keep, and returns how many there are.
  int64_t list_features() {
    int64_t count = 0;
    for (int64_t feature = 0; feature < plan.features; ++feature) {
      const Vec w = weights[feature];
      if (to_bits((w > plan.least) | (w < -plan.least))) moving[count++] = feature;
    }
    return count;
  }

 private:
  // A pass over the `moving` rows in a new order. Those that stay still leave the list.
  int64_t revisit(int64_t count) {
    for (int64_t i = count - 1; i > 0; --i) {
      random = random * 6364136223846793005u + 1442695040888963407u;
      std::swap(moving[i], moving[(random >> 32) * (i + 1) >> 32]);
    }
    int64_t still_moving = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (layout == RowLayout::sparse && i + kAhead < count) {
        const int64_t next = moving[i + kAhead], at = plan.columns.offsets[next];
        prefetch(plan.columns.members, at, 32), prefetch(plan.values, at, 32);
        prefetch(duals, next, 1);
      }
      if (const int32_t row = moving[i]; visit(row)) moving[still_moving++] = row;
    }
    return still_moving;
  }

  // Solves for one row's duals, and says whether that moved any.
  FASTMLR_INLINE bool visit(int64_t row) {
    constexpr bool dense = layout == RowLayout::dense;
    const int64_t first = dense ? row * plan.features : plan.columns.offsets[row];
    const int64_t count = dense ? plan.features : plan.columns.offsets[row + 1] - first;
    const float* values = plan.values + first;
    const int32_t* columns = dense ? nullptr : plan.columns.members + first;
    Vec* const all = weights;
    const auto weight = [&](int64_t i) -> Vec& { return all[dense ? i : columns[i]]; };

    Vec sums[4] = {bias * plan.intercept};
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
      for (int chain = 0; chain < 4; ++chain) sums[chain] += values[i + chain] * weight(i + chain);
    }
    for (; i < count; ++i) sums[0] += values[i] * weight(i);

    const Mask bits = (Mask{} + 1) << lane_numbers();
    const Mask positive = (bits & static_cast<int32_t>(labels[row].positive)) != 0;
    const Mask negative = (bits & static_cast<int32_t>(labels[row].negative)) != 0;
    const Vec before = duals[row];
    const Vec residual = keep(positive, splat(2)) - ((sums[0] + sums[1]) + (sums[2] + sums[3])) -
                         before * (0.5f / plan.costs[row]);
    Vec after = before + residual * (1 / curvatures[row]);
    after = keep((positive & (after > 0)) | (negative & (after < 0)), after);
    const Vec error = (after - before) * curvatures[row];
    const Mask moves = (error > plan.tolerance) | (error < -plan.tolerance);
    if (!to_bits(moves)) return false;
    const Vec change = keep(moves, after - before);
    duals[row] = before + change;
    bias += plan.intercept * change;
    for (i = 0; i < count; ++i) weight(i) += values[i] * change;
    return true;
  }
};

template <RowLayout layout>
void run(const LinearSvmPlan& plan, Context& context) {
  const int64_t rows = plan.rows, blocks = ceil_div(plan.labels, kLanes);
  const Team team{static_cast<int>(smaller(blocks, context.threads))};
  float* curvatures = reserve<float>(context, rows);
  const Buffers<float> weights(context, team.size, plan.features * kLanes);
  const Buffers<float> duals(context, team.size, rows * kLanes);
  const Buffers<RowLabels> labels(context, team.size, rows);
  const Buffers<int32_t> moving(context, team.size, larger(rows, plan.features));
  const Buffers<Weight> candidates(context, team.size, plan.features);
  if (context.sizing()) return;

  const auto start_of = [&](int64_t row) {
    return layout == RowLayout::dense ? row * plan.features : plan.columns.offsets[row];
  };
  for (int64_t row = 0; row < rows; ++row) {
    float sum = plan.intercept * plan.intercept + 0.5f / plan.costs[row];
    for (int64_t at = start_of(row); at < start_of(row + 1); ++at) {
      sum += plan.values[at] * plan.values[at];
    }
    curvatures[row] = sum;
  }
  team.run(blocks, [&](int64_t block, int worker) {
    Solver<layout> solver{.plan = plan,
                          .curvatures = curvatures,
                          .weights = reinterpret_cast<Vec*>(weights[worker]),
                          .duals = reinterpret_cast<Vec*>(duals[worker]),
                          .labels = labels[worker],
                          .moving = moving[worker],
                          .candidates = candidates[worker]};
    const int64_t first = block * kLanes;
    const int lanes = smaller(kLanes, plan.labels - first);
    solver.start(first, lanes);
    for (int64_t stage = 0; stage < plan.stages; ++stage) {
      solver.solve(stage ? plan.ends[stage - 1] : 0, plan.ends[stage], plan.rounds[stage]);
      const int64_t nonzero = solver.list_features();
      for (int lane = 0; lane < lanes; ++lane) {
        solver.keep_largest(lane, stage * plan.labels + first + lane, nonzero);
      }
    }
  });
}

}  // namespace

void linear_svm(const LinearSvmPlan& plan, Context& context) {
  if (plan.layout == RowLayout::dense) return run<RowLayout::dense>(plan, context);
  run<RowLayout::sparse>(plan, context);
}

}  // namespace fastmlr::FASTMLR_ISA
