// Any listing of a graph's edges, brought into the one form that the kernels read.
#pragma once

#include <stdexcept>

#include "cpu/common/graph_indices.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/propagate/plan.h"

namespace fastmlr::FASTMLR_ISA {

// Row i has the edges offsets[i] to offsets[i + 1] - 1.
struct EdgeList {
  const int64_t* offsets;
  const int32_t* sources;
  const float* weights;
  int64_t count, longest;  // edges in all, and in one row
};

// A frozen graph is read in place. What another listing lacks is written into the workspace.
class EdgeLister {
 public:
  EdgeLister(const EdgePlan& plan, int64_t n, Context& context) : plan_(plan), n_(n) {
    if (plan.listing == Listing::slots) {
      offsets_ = reserve<int64_t>(context, n + 1);
      sources_ = reserve<int32_t>(context, plan.edge_count);
    } else if (plan.listing == Listing::by_place) {
      weights_ = reserve<float>(context, plan.edge_count);
    }
  }

  // Only slots can hold a wrong index: no user sees a list of edges once it has been checked.
  EdgeList list(int threads) const {
    const Team team{useful_threads(8.0 * plan_.edge_count, threads)};
    if (plan_.listing == Listing::slots) return list_slots(team);
    if (plan_.offsets[n_] != plan_.edge_count) {
      throw std::invalid_argument("offsets must end at the number of edges");
    }
    if (plan_.listing == Listing::by_place) {
      team.run_ranges(plan_.edge_count, kRun, [&](int64_t begin, int64_t end, int) {
        for (int64_t at = begin; at < end; ++at) weights_[at] = plan_.values[plan_.places[at]];
      });
    }
    int64_t longest = 0;
    for (int64_t row = 0; row < n_; ++row) {
      longest = larger(longest, plan_.offsets[row + 1] - plan_.offsets[row]);
    }
    return {plan_.offsets, plan_.sources, weights_ ? weights_ : plan_.values, plan_.edge_count,
            longest};
  }

 private:
  static constexpr int64_t kRun = 8192;  // edges in a task

  EdgeList list_slots(Team team) const {
    const int64_t k = plan_.edge_count / n_, *indices = plan_.indices;
    std::atomic<bool> valid = true;
    team.run_ranges(plan_.edge_count, kRun, [&](int64_t begin, int64_t end, int) {
      for (int64_t at = begin; at < end; ++at) sources_[at] = static_cast<int32_t>(indices[at]);
      if (!all_below(indices + begin, end - begin, n_)) valid = false;
    });
    if (!valid) check_indices(indices, n_, k);
    for (int64_t row = 0; row <= n_; ++row) offsets_[row] = row * k;
    return {offsets_, sources_, plan_.values, plan_.edge_count, k};
  }

  EdgePlan plan_;
  int64_t n_;
  int64_t* offsets_ = nullptr;
  int32_t* sources_ = nullptr;
  float* weights_ = nullptr;
};

}  // namespace fastmlr::FASTMLR_ISA
