// Any listing of a graph's edges, checked and brought into the one form that the kernels read.
#pragma once

#include <stdexcept>

#include "cpu/common/edges.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/propagate/plan.h"

namespace fastmlr::FASTMLR_ISA {

// Row i has the edges offsets[i] to offsets[i + 1] - 1.
struct EdgeList {
  const int64_t* offsets;
  const int32_t* sources;
  const float* weights;
  int64_t longest;  // row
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

  // Throws std::invalid_argument unless every edge lies within the arrays and leads to a label.
  EdgeList list(int threads) const {
    std::atomic<bool> valid = true;
    const double work = (plan_.listing == Listing::in_order ? 1.0 : 8.0) * plan_.edge_count;
    Team{useful_threads(work, threads)}.run_ranges(plan_.edge_count, 8192,
                                                   [&](int64_t begin, int64_t end, int) {
                                                     if (!list_range(begin, end)) valid = false;
                                                   });
    if (plan_.listing == Listing::slots) {
      const int64_t k = plan_.edge_count / n_;
      if (!valid) check_indices(plan_.indices, n_, k);
      for (int64_t row = 0; row <= n_; ++row) offsets_[row] = row * k;
      return {offsets_, sources_, plan_.values, k};
    }
    const int64_t* offsets = plan_.offsets;
    int64_t longest = 0;
    uint64_t signs = 0;  // the top bit is set by a negative offset or length
    for (int64_t row = 0; row < n_; ++row) {
      const uint64_t length = static_cast<uint64_t>(offsets[row + 1]) - offsets[row];
      signs |= length | offsets[row];
      longest = larger(longest, static_cast<int64_t>(length));
    }
    if (!valid || signs >> 63 || offsets[0] != 0 || offsets[n_] != plan_.edge_count) {
      throw std::invalid_argument("the graph's list of edges is damaged");
    }
    return {offsets, plan_.sources, weights_ ? weights_ : plan_.values, longest};
  }

 private:
  bool list_range(int64_t begin, int64_t end) const {
    if (plan_.listing == Listing::slots) {
      const int64_t* indices = plan_.indices;
      int32_t* sources = sources_;
      for (int64_t at = begin; at < end; ++at) sources[at] = static_cast<int32_t>(indices[at]);
      return all_below(indices + begin, end - begin, n_);
    }
    if (plan_.listing == Listing::by_place) {
      const int64_t* places = plan_.places;
      if (!all_below(places + begin, end - begin, plan_.edge_count)) return false;
      for (int64_t at = begin; at < end; ++at) weights_[at] = plan_.values[places[at]];
    }
    uint32_t highest = 0;  // a negative source counts as a very high one
    for (int64_t at = begin; at < end; ++at) {
      const auto source = static_cast<uint32_t>(plan_.sources[at]);
      highest = source > highest ? source : highest;
    }
    return highest < n_;
  }

  EdgePlan plan_;
  int64_t n_;
  int64_t* offsets_ = nullptr;
  int32_t* sources_ = nullptr;
  float* weights_ = nullptr;
};

}  // namespace fastmlr::FASTMLR_ISA
