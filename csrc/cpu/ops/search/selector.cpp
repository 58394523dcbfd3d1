#include "cpu/ops/search/selector.h"

#include "cpu/ops/search/costs.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

void tighten(Query& query, double bound) {
  const float rounded = rounded_up(bound);
  if (rounded < query.bound) query.bound = rounded;
}

}  // namespace

double Selector::product_cost(Key key) const {
  const double cost = wide_key::cost(key);
  return plan.metric == Metric::euclidean ? cost * cost / 2 : cost;
}

// Measures the first `count` rows of `numbers`.
void Selector::measure(const Query& query, int64_t count, Key* to) {
  const int64_t d = plan.d, fetched = smaller(d, 1024), ahead = smaller(8, 1 + 512 / d);
  const auto for_each_row = [&, rows = plan.rows, chosen = numbers](auto cost) {
    for (int64_t at = -ahead; at < count; ++at) {
      if (at + ahead < count && has_plain_rows(rows)) {
        prefetch(plain_row(rows, chosen[at + ahead], d, row), 0, fetched);
      }
      if (at < 0) continue;
      const int64_t j = chosen[at];
      to[at] = wide_key::make(cost(plain_row(rows, j, d, row), j), j);
    }
  };
  const float *data = query.data, *bias = plan.bias;
  if (plan.metric == Metric::euclidean) {
    for_each_row([&](const float* x, int64_t) { return euclidean_distance(data, x, d); });
  } else if (plan.metric == Metric::cosine) {
    for_each_row([&](const float* x, int64_t j) {
      return cosine_distance(data, query.scale, x, scales[j], d);
    });
  } else {
    for_each_row([&](const float* x, int64_t j) {
      return -(precise_dot(data, x, d) + (bias ? bias[j] : 0));
    });
  }
  measured += count;
}

int64_t Selector::measure_best(Query& query) {
  const Shortlist& list = query.shortlist;
  const int64_t k = plan.k, few = k + k / 16 + 1;
  // The rows of the lowest low ends go first. They are nearly the k best, and the bound that they
  // give rules out most of the others.
  const float first = list.count > few
                          ? near_kth_lowest(list.lows, list.count, k, few, -INFINITY, numbers)
                          : INFINITY;
  int64_t count = list.between(NAN, first, numbers);
  measure(query, count, keys);
  if (count < k) return count;
  keep_lowest(keys, count, k);
  if (count < list.count) {
    tighten(query, product_cost(keys[k - 1]) - query.offset + query.margin);
    count = list.between(first, query.bound, numbers);
    measure(query, count, keys + k);
    if (count > 0) keep_lowest(keys, k + count, k);
  }
  return k;
}

void Selector::cut(Query& query) {
  Shortlist& list = query.shortlist;
  const int64_t k = plan.k;
  const float high = near_kth_lowest(list.highs, list.count, k, k + k / 8, INFINITY, numbers);
  tighten(query, high + 2 * query.margin);
  list.drop_above(query.bound);
  if (list.count > longest - (longest - k) / 3) {
    list.count = measure_best(query);
    const double worst = product_cost(keys[k - 1]);
    tighten(query, worst - query.offset + query.margin);
    // A later row loses a tie. Where none can do better than tie, only a NaN can still get in.
    if (query.ties_every_row || (worst == 0 && plan.metric != Metric::dot)) query.bound = -INFINITY;
    query.finished = worst != worst;
    for (int64_t at = 0; at < k; ++at) {
      const double cost = product_cost(keys[at]) - query.offset;
      list.lows[at] = query.bound == -INFINITY ? NAN : -rounded_up(-cost);
      list.highs[at] = rounded_up(cost);
      list.indices[at] = wide_key::index(keys[at]);
    }
  }
  query.limit = smaller(longest, list.count + larger(list.count, 16));
}

void Selector::finish(Query* parts, int64_t part_count, float* values, int64_t* indices) {
  Query& query = parts[0];
  Shortlist& all = query.shortlist;
  for (int64_t part = 1; part < part_count; ++part) {
    const Shortlist& list = parts[part].shortlist;
    std::memmove(all.lows + all.count, list.lows, list.count * sizeof(float));
    std::memmove(all.indices + all.count, list.indices, list.count * sizeof(int32_t));
    all.count += list.count;
  }
  query.bound = INFINITY;  // a part's bound may count on the order of its rows
  const int64_t count = measure_best(query);
  sort_keys(keys, count);
  for (int64_t rank = 0; rank < plan.k; ++rank) {
    const double cost = rank < count ? wide_key::cost(keys[rank]) : INFINITY;
    values[rank] = static_cast<float>(plan.metric == Metric::dot ? 0 - cost : cost);
    indices[rank] = rank < count ? wide_key::index(keys[rank]) : -1;
  }
}

}  // namespace fastmlr::FASTMLR_ISA
