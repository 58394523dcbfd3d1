// From shortlists to results: one thread's tools for cutting them back and measuring their rows.
#pragma once

#include "cpu/common/select.h"
#include "cpu/ops/search/shortlist.h"

namespace fastmlr::FASTMLR_ISA {

// One query's progress through one part of the rows. Its intervals are of the product cost less
// `offset`, give or take `margin`. The product cost is half the squared Euclidean distance, the
// cosine distance, or the negated score.
struct alignas(64) Query {
  float bound;  // a row whose low end is above this is not among the k best
  // A product is `step` times the tile's. Its error is at most `per_norm` times the row's norm
  // plus `per_error` times the norm of the row's rounding error.
  float step, per_norm, per_error;
  Shortlist shortlist;
  int64_t limit;        // a longer shortlist is cut back
  const Key* excluded;  // the rows to leave out that are still to come, as `excluded_row` reads

  const float* data;
  double scale, offset, margin;
  bool outright;  // a low end that is not NaN is a measured cost, and intervals are of that cost
  bool finished;  // its k best are NaN, and no later row can come before those

  // Keeps the listed rows, to be measured, and drops what a screen said of them.
  void forget_intervals() {
    for (int64_t at = 0; at < shortlist.count; ++at) shortlist.lows[at] = shortlist.highs[at] = NAN;
    bound = INFINITY, offset = margin = 0, outright = true;
  }
};

FASTMLR_INLINE int64_t excluded_row(Key key) { return static_cast<int64_t>(key >> 32); }

struct Selector {
  const SearchPlan& plan;
  const double* scales;  // of the rows, for the cosine metric
  int64_t longest;       // the most rows that a shortlist may keep
  // Scratch: kLanes rows of floats, and room for a query's shortlists in all parts.
  float* copies;
  Key* keys;
  int32_t* numbers;
  int64_t measured = 0;  // pairs, so far

  // Tightens the query's bound and drops the rows above it. If too many are left, measures them.
  void cut(Query& query);

  // Joins a query's shortlists, which lie one after another, and writes its results.
  void finish(Query* parts, int64_t part_count, float* values, int64_t* indices);

 private:
  // Leaves keys in `keys`, the shortlist's k best among them, and returns how many.
  int64_t measure_best(Query& query);
  void measure(const Query& query, int64_t count, Key* to);
  double product_cost(const Query& query, Key key) const;
  bool ties_every_row(const Query& query) const;
};

}  // namespace fastmlr::FASTMLR_ISA
