#include "cpu/ops/search/selector.h"

#include <cfloat>

#include "cpu/ops/search/costs.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

// A float that is not below x, and x itself if that is one.
float rounded_up(double x) {
  const auto nearest = static_cast<float>(x);
  return nearest < x ? std::fmax(static_cast<float>(x + std::abs(x) * 0x1p-22), -FLT_MAX) : nearest;
}

void tighten(Query& query, double bound) {
  const float rounded = rounded_up(bound);
  if (rounded < query.bound) query.bound = rounded;
}

}  // namespace

double Selector::product_cost(const Query& query, Key key) const {
  const double cost = wide_key::cost(key);
  return plan.metric == Metric::euclidean && !query.outright ? cost * cost / 2 : cost;
}

// All but the rows that are not finite, which no screen rules out.
bool Selector::ties_every_row(const Query& query) const {
  return plan.metric != Metric::euclidean && !plan.bias &&
         precise_dot(query.data, query.data, plan.d) == 0;
}

// Measures the first `count` rows of `numbers`.
void Selector::measure(const Query& query, int64_t count, Key* to) {
  const int64_t d = plan.d;
  const bool in_place = has_plain_rows(plan.rows);
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t length = smaller(kLanes, count - first);
    const int32_t* chosen = numbers + first;
    RowList rows;
    const int64_t known = in_place ? smaller(kLanes + kRowsAhead, count - first) : length;
    for (int64_t at = 0; at < kLanes + kRowsAhead; ++at) {
      rows[at] =
          at < known ? plain_row(plan.rows, chosen[at], d, copies + at % kLanes * d) : rows[0];
    }
    if (plan.metric == Metric::cosine) {
      double row_scales[kLanes], costs[kLanes];
      for (int at = 0; at < kLanes; ++at) row_scales[at] = scales[chosen[at < length ? at : 0]];
      for (int64_t at = 0; at < length; at += kCosines) {
        cosine_distances(query.data, query.scale, rows + at, row_scales + at, d, costs + at);
      }
      for (int64_t at = 0; at < length; ++at) {
        to[first + at] = wide_key::make(costs[at], chosen[at]);
      }
      continue;
    }
    float biases[kLanes] = {}, costs[kLanes];
    for (int64_t at = 0; plan.bias && at < length; ++at) biases[at] = plan.bias[chosen[at]];
    Vec sums;
    if (plan.metric == Metric::dot) {
      sum_pairs<Metric::dot, 1>(query.data, rows, length, d, &sums);
      store(costs, costs_of_sums<Metric::dot>(sums, load(biases)));
    } else {
      sum_pairs<Metric::euclidean, 1>(query.data, rows, length, d, &sums);
      store(costs, costs_of_sums<Metric::euclidean>(sums, Vec{}));
    }
    for (int64_t at = 0; at < length; ++at) {
      to[first + at] = costs[at] == costs[at]
                           ? wide_key::make(costs[at], chosen[at])
                           : wide_key::make(precise_cost(plan.metric, query.data, rows[at],
                                                         sums[at], biases[at], d),
                                            chosen[at]);
    }
  }
  measured += count;
}

int64_t Selector::measure_best(Query& query) {
  Shortlist& list = query.shortlist;
  const int64_t k = plan.k, few = k + k / 16 + 1;
  if (query.outright) {
    if (list.count > few + 8) {
      list.drop_above(near_kth_lowest(list.lows, list.count, k, few + 4, INFINITY, numbers));
    }
    int64_t known = 0, unknown = 0;
    for (int64_t at = 0; at < list.count; ++at) {
      if (list.lows[at] == list.lows[at]) {
        keys[known++] = wide_key::make(list.lows[at], list.indices[at]);
      } else {
        numbers[unknown++] = list.indices[at];
      }
    }
    if (unknown) measure(query, unknown, keys + known);
    return list.count;
  }
  // The rows of the lowest low ends go first. They are nearly the k best, and the bound that they
  // give rules out most of the others.
  const float first = list.count > few
                          ? near_kth_lowest(list.lows, list.count, k, few, -INFINITY, numbers)
                          : INFINITY;
  const int64_t count = list.between(NAN, first, numbers);
  measure(query, count, keys);
  if (count == list.count) return count;
  keep_lowest(keys, count, k);
  tighten(query, product_cost(query, keys[k - 1]) - query.offset + query.margin);
  const int64_t others = list.between(first, query.bound, numbers);
  measure(query, others, keys + k);
  return k + others;
}

void Selector::cut(Query& query) {
  Shortlist& list = query.shortlist;
  const int64_t k = plan.k;
  const float high = near_kth_lowest(list.highs, list.count, k, k + k / 8, INFINITY, numbers);
  tighten(query, high + 2 * query.margin);
  list.drop_above(query.bound);
  if (list.count > longest - (longest - k) / 3) {
    keep_lowest(keys, measure_best(query), k);
    list.count = k;
    const double worst = product_cost(query, keys[k - 1]);
    tighten(query, worst - query.offset + query.margin);
    // A later row loses a tie. Where none can do better than tie, only a NaN can still get in.
    if (ties_every_row(query) || (worst == 0 && plan.metric != Metric::dot)) {
      query.bound = -INFINITY;
    }
    query.finished = worst != worst;
    for (int64_t at = 0; at < k; ++at) {
      const double cost = product_cost(query, keys[at]) - query.offset;
      list.lows[at] = query.bound == -INFINITY || query.outright ? NAN : -rounded_up(-cost);
      list.highs[at] = rounded_up(cost);
      list.indices[at] = wide_key::index(keys[at]);
    }
  }
  query.limit = smaller(longest, list.count + larger(list.count, 16));
}

void Selector::finish(Query* parts, int64_t part_count, float* values, int64_t* indices) {
  Query& query = parts[0];
  Shortlist& all = query.shortlist;
  bool any_outright = false;  // a part may have given up its screen
  for (int64_t part = 0; part < part_count; ++part) any_outright |= parts[part].outright;
  for (int64_t part = 0; any_outright && part < part_count; ++part) {
    if (!parts[part].outright) parts[part].forget_intervals();
  }
  for (int64_t part = 1; part < part_count; ++part) {
    const Shortlist& list = parts[part].shortlist;
    std::memmove(all.lows + all.count, list.lows, list.count * sizeof(float));
    std::memmove(all.indices + all.count, list.indices, list.count * sizeof(int32_t));
    all.count += list.count;
  }
  query.bound = INFINITY;  // a part's bound may count on the order of its rows
  int64_t count = measure_best(query);
  if (plan.k == 1) {
    for (; count > 1; --count) keys[0] = keys[count - 1] < keys[0] ? keys[count - 1] : keys[0];
  } else if (count > larger(plan.k, 16)) {  // up to 16 are sorted at once
    keep_lowest(keys, count, plan.k);
    count = plan.k;
  }
  if (count > 1) sort_keys(keys, count);
  for (int64_t rank = 0; rank < plan.k; ++rank) {
    const double cost = rank < count ? wide_key::cost(keys[rank]) : INFINITY;
    values[rank] = static_cast<float>(plan.metric == Metric::dot ? 0 - cost : cost);
    indices[rank] = rank < count ? wide_key::index(keys[rank]) : -1;
  }
}

}  // namespace fastmlr::FASTMLR_ISA
