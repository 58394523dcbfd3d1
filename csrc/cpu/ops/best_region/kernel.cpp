// Each label's best region. A strip of regions is scored against all the labels, which gives each
// of its regions' levels; it is then compared with the best so far, and overwritten by the next.
#include <algorithm>
#include <limits>

#include "cpu/common/exp_log.h"
#include "cpu/common/rows.h"
#include "cpu/ops/best_region/factors.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kBlock = 4 * kPanel;  // labels of a task

// `Panels::score` for so few rows that packing would cost more than the product.
void score_directly(const RegionInputs& in, Matrix regions, int64_t first, int64_t end, Tile scores,
                    float* label) {
  const float* rows = static_cast<const float*>(regions.data);
  for (int64_t j = first; j < end; ++j) {
    read_labels(in, j, 1, 0, in.d, {label, 0});
    for (int64_t i = 0; i < in.batch * in.r; ++i)
      scores.row(i)[j] = dot(rows + i * regions.row_stride, label, in.d);
  }
  for (int64_t i = 0; i < in.batch * in.r; ++i)
    std::fill(scores.row(i) + end, scores.row(i) + round_up(end, kLanes), 0.f);
}

FASTMLR_INLINE Mask first_lanes(int64_t count) {
  return lane_numbers() < static_cast<int32_t>(smaller(count, kLanes));
}

FASTMLR_INLINE Vec higher(Vec a, Vec b) { return b > a ? b : a; }

template <int width = kLanes / 2>
FASTMLR_INLINE float highest(Vec v) {
  v = higher(v, interleave<width, true>(v, v, Lanes{}));
  if constexpr (width == 1) {
    return v[0];
  } else {
    return highest<width / 2>(v);
  }
}

struct Range {
  float bottom, top;  // NaN is passed over
};

FASTMLR_INLINE Range range_of(float* row, int64_t n) {
  const int64_t last = (n - 1) / kLanes * kLanes;
  store(row + last, first_lanes(n - last) ? load(row + last) : splat(row[0]));
  Vec top = splat(-kInfinity), negated = top;
  for (int64_t j = 0; j < n; j += kLanes)
    top = higher(top, load(row + j)), negated = higher(negated, -load(row + j));
  return {-highest(negated), highest(top)};
}

// Σ term(j), where `term` gives the vector that starts at j.
template <typename Term>
FASTMLR_INLINE double sum_row(int64_t n, Term term) {
  constexpr int64_t kRun = 64 * kLanes;  // restart the float sums, or their error grows with n
  double total = 0;
  for (int64_t j = 0; j < n;) {
    Vec part{};
    for (const int64_t end = smaller(n, j + kRun); j < end; j += kLanes)
      part += keep(first_lanes(n - j), term(j));
    total += sum(part);
  }
  return total;
}

// T log mean exp(score / T) is top + rest. Kept apart, they lose none of a high score's digits.
struct Level {
  float top = 0, rest = 0;
};

Level level_of(float* row, int64_t n, double temperature) {
  const Range range = range_of(row, n);
  const float inverse = 1 / temperature;
  const auto exponent = [&](int64_t j) { return (load(row + j) - range.top) * inverse; };
  if ((range.top - range.bottom) * inverse < 0.25f) {  // exp would round their differences away
    const double shortfall = sum_row(n, [&](int64_t j) {
      const Vec z = exponent(j);
      Vec series = splat(1.f / 720);
      for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f})
        series = series * z + term;
      return series * z;
    });
    return {range.top, static_cast<float>(temperature * std::log1p(shortfall / n))};
  }
  const double total = sum_row(n, [&](int64_t j) { return exp_of_negative(exponent(j)); });
  return {range.top, static_cast<float>(temperature * std::log(total / n))};
}

// Turns a region's scores into their gradients: of the labels that it won, less the softmax's share
// of those labels' total.
void to_slopes(float* row, const RegionGradientPlan& plan, int64_t photo, int64_t region) {
  const int64_t n = plan.inputs.n, *indices = plan.indices + photo * n;
  const float* upstream = plan.upstream + photo * n;
  const float top = range_of(row, n).top, inverse = 1 / plan.inputs.temperature;
  const double total = sum_row(n, [&](int64_t j) {
    store(row + j, exp_of_negative((load(row + j) - top) * inverse));
    return load(row + j);
  });
  double won = 0;
  int64_t leader = 0;
  for (int64_t j = 0; j < n; ++j) won += indices[j] == region ? upstream[j] : 0;
  while (leader < n - 1 && row[leader] != 1) ++leader;
  const float share = won / total;
  for (int64_t j = 0; j < n; ++j)
    row[j] = (indices[j] == region ? upstream[j] : 0) - share * row[j];
  // The slopes add up to 0. The leader's own terms would cancel where its softmax is nearly 1.
  if (total < 2) {
    row[leader] = 0;
    row[leader] = -sum_row(n, [&](int64_t j) { return load(row + j); });
  }
}

// Without competition, each score has one region and one label behind it. All is in floats.
void plain_gradient(const RegionGradientPlan& plan, Context& context) {
  const RegionInputs& in = plan.inputs;
  const Team team{useful_threads(4.0 * in.batch * in.n * in.d, context.threads)};
  const Buffers<double> sums(context, team.size, in.d);
  if (context.sizing()) return;

  const float* regions = static_cast<const float*>(in.regions.data);
  const float* labels = static_cast<const float*>(in.labels.data);
  float* regions_gradient = static_cast<float*>(plan.regions_gradient.data);
  const auto region_of = [&](int64_t photo, int64_t label) {
    return (photo * in.r + plan.indices[photo * in.n + label]) * in.d;
  };
  if (plan.for_regions == Gradient::wanted) {
    team.run(in.batch, [&](int64_t photo, int) {
      std::fill_n(regions_gradient + photo * in.r * in.d, in.r * in.d, 0);
      for (int64_t label = 0; label < in.n; ++label) {
        float* to = regions_gradient + region_of(photo, label);
        const float slope = plan.upstream[photo * in.n + label], *from = labels + label * in.d;
        for (int64_t k = 0; k < in.d; ++k) to[k] += slope * from[k];
      }
    });
  }
  if (plan.for_labels == Gradient::wanted) {
    team.run(in.n, [&](int64_t label, int worker) {
      double* to = sums[worker];
      std::fill_n(to, in.d, 0);
      for (int64_t photo = 0; photo < in.batch; ++photo) {
        const float slope = plan.upstream[photo * in.n + label];
        const float* from = regions + region_of(photo, label);
        for (int64_t k = 0; k < in.d; ++k) to[k] += slope * from[k];
      }
      std::copy_n(to, in.d, static_cast<float*>(plan.labels_gradient.data) + label * in.d);
    });
  }
}

}  // namespace

void best_region(const BestRegionPlan& plan, Context& context) {
  const RegionInputs& in = plan.inputs;
  const int64_t n = in.n, stride = padded_stride(n);
  const int64_t group = larger(1, kStrip / in.r);  // photos of few regions share a strip
  const double work = 1.0 * smaller(group, in.batch) * in.r * round_up(n, kLanes) * (in.d + 16);
  const Batch groups(ceil_div(in.batch, group), work, context.threads);
  const bool direct = in.batch * in.r <= kDirectRows;
  const Panels panels(in, direct ? 0 : in.batch * in.r, context);
  const Buffers<float> spares(context, direct * groups.workers(), round_up(in.d, kLanes));
  const Buffers<float> lefts(context, (in.in_pairs || !has_plain_rows(in.regions)) * groups.slots,
                             smaller(kStrip, in.batch * in.r) * padded_stride(in.d));
  const Buffers<float> strips(context, groups.slots, smaller(kStrip, in.batch * in.r) * stride);
  const Buffers<float> tops(context, groups.slots, stride);
  const Buffers<Mask> places(context, groups.slots, stride / kLanes);
  if (context.sizing()) return;

  panels.fill(Team{useful_threads(8.0 * n * in.d, context.threads)});
  // A team shares out the labels, in whole panels.
  const int64_t step = smaller(kBlock, round_up(ceil_div(n, groups.team_size), kPanel));
  groups.run([&](int64_t problem, int slot, Team team) {
    const Tile scores{strips[slot], stride};
    const int64_t end_row = smaller(in.batch, (problem + 1) * group) * in.r;
    for (int64_t row = problem * group * in.r, count; row < end_row; row += count) {
      const int64_t left = end_row - row;
      count = smaller(left, round_up(ceil_div(left, ceil_div(left, kStrip)), 6));  // even strips
      const Matrix regions = left_factor(in, shifted(in.regions, 0, row, 0), count,
                                         {lefts[slot], padded_stride(in.d)});
      team.run_ranges(n, step, [&](int64_t first, int64_t end, int worker) {
        if (direct) {
          score_directly(in, regions, first, end, scores, spares[worker]);
        } else {
          panels.score(regions, count, first, end, scores, worker);
        }
        if (plan.table)
          copy(scores.from(0, first), count, end - first, {plan.table + row * n + first, n});
      });
      Level levels[kStrip];
      if (in.temperature) {
        team.run(count,
                 [&](int64_t i, int) { levels[i] = level_of(scores.row(i), n, in.temperature); });
      }
      team.run_ranges(n, step, [&](int64_t first, int64_t end, int) {
        float* top = tops[slot];
        Mask* where = places[slot];
        for (int64_t i = 0, photo = row / in.r, region = row % in.r; i < count; ++i) {
          const Mask here = Mask{} + static_cast<int32_t>(region);
          for (int64_t j = first; j < end; j += kLanes) {
            const Vec score = load(scores.row(i) + j) - levels[i].top - levels[i].rest;
            const Vec best = load(top + j);
            const Mask wins = (here == 0) | ((best == best) & ~(score <= best));  // NaN is highest
            store(top + j, wins ? score : best);
            where[j / kLanes] = wins ? here : where[j / kLanes];
          }
          if (++region < in.r) continue;
          std::copy(top + first, top + end, plan.scores + photo * n + first);
          for (int64_t j = first; j < end; ++j)
            plan.indices[photo * n + j] = where[j / kLanes][j % kLanes];
          region = 0, ++photo;
        }
      });
    }
  });
}

// Only a region that won a label has a gradient. The winners are gathered a strip for each thread.
void region_gradient(const RegionGradientPlan& plan, Context& context) {
  const RegionInputs& in = plan.inputs;
  if (!in.temperature) return plain_gradient(plan, context);
  const int64_t n = in.n, d = in.d, rows = in.batch * in.r, width = round_up(d, kLanes);
  const bool for_regions = plan.for_regions == Gradient::wanted;
  const bool for_labels = plan.for_labels == Gradient::wanted;
  const int64_t most_winners = in.batch * smaller(in.r, n);
  const Team team{useful_threads(2.0 * most_winners * n * d, context.threads)};
  const int64_t height = smaller(most_winners, (in.in_pairs ? 4 : 2) * kStrip * team.size);
  const auto reserve_tile = [&](bool wanted, int64_t count, int64_t length) {
    return Tile{reserve<float>(context, wanted * count * padded_stride(length)),
                padded_stride(length)};
  };
  // Few winners pass over the labels once, so packing them all beforehand would not repay itself.
  const bool few = most_winners <= kStrip;
  const Panels panels(in, plan.table ? 0 : most_winners, context);
  const int64_t slab = round_up(ceil_div(d, team.size), kLanes);
  const Buffers<float> label_blocks(context, few * team.size, kPanel * padded_stride(slab));
  int64_t* winners = reserve<int64_t>(context, rows);
  const Tile slopes = reserve_tile(true, height, n), pulls = reserve_tile(for_regions, height, d);
  const Tile gathered = reserve_tile(few && for_labels, height, d);
  const Tile to_score = reserve_tile(!plan.table, height, d);
  const Tile by_label = in.in_pairs ? reserve_tile(for_labels, floats_for(in, height), n) : slopes;
  // A product writes whole vectors of floats. Sums over several passes have to be kept for all.
  const bool is_staged = for_labels && (width != d || plan.labels_gradient.is_rounded());
  const bool in_passes = height < most_winners;
  const Buffers<float> staged(context, is_staged * (in_passes ? 1 : team.size),
                              (in_passes ? n : kStrip) * width);
  // The right sides of those two products, in panels of kPanel coordinates.
  const int64_t labels_deep = floats_for(in, n), regions_deep = floats_for(in, height);
  const int64_t panels_wide = !few * round_up(d, kPanel);
  float* label_panels = reserve<float>(context, for_regions * labels_deep * panels_wide);
  float* region_panels = reserve<float>(context, for_labels * regions_deep * panels_wide);
  if (context.sizing()) return;

  std::fill_n(winners, rows, 0);
  for (int64_t photo = 0; photo < in.batch; ++photo) {
    for (int64_t j = 0; j < n; ++j) winners[photo * in.r + plan.indices[photo * n + j]] = 1;
  }
  team.run(for_regions * rows, [&](int64_t row, int) {
    const Output& to = plan.regions_gradient;
    if (!winners[row]) std::memset(to.from(row, 0).data, 0, d * element_bytes(to.dtype));
  });
  int64_t winner_count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    if (winners[row]) winners[winner_count++] = row;
  }
  panels.fill(team);
  team.run_ranges((for_regions && !few) * d, kPanel, [&](int64_t first, int64_t end, int) {
    right_factor(in, n, end - first, {label_panels + first * labels_deep, kPanel},
                 [&](int64_t top, int64_t count, Tile to) {
                   read_labels(in, top, count, first, end - first, to);
                 });
  });
  const auto multiply_panels = [&](Matrix a, const float* b, int64_t b_height, int64_t count,
                                   int64_t depth, Tile c, Into into) {
    for (int64_t k = 0; k < d; k += kPanel) {
      product(in, a, row_major(b + k * b_height, kPanel), count, smaller(kPanel, d - k), depth,
              c.from(0, k), into);
    }
  };

  for (int64_t done = 0; done < winner_count; done += height) {
    const int64_t count = smaller(height, winner_count - done), *own = winners + done;
    const auto gather = [&](int64_t top, int64_t bottom, int64_t first, int64_t end, Tile to) {
      for (int64_t i = top; i < bottom; ++i)
        pack(shifted(in.regions, 0, own[i], first), 1, end - first, to.from(i - top, 0));
    };
    const auto scatter = [&](int64_t top, int64_t bottom, int64_t first, int64_t end) {
      for (int64_t i = top; i < bottom; ++i)
        write(pulls.from(i, first), 1, end - first, plan.regions_gradient.from(own[i], first));
    };
    const int64_t share = round_up(ceil_div(count, team.size), 2);  // no pair is split
    team.run_ranges(count, share, [&](int64_t top, int64_t bottom, int worker) {
      const FlushTinyNumbers flush;
      const int64_t mine = bottom - top, above = floats_for(in, top);
      const Tile own_slopes = slopes.from(top, 0);
      if (few && for_labels) gather(top, bottom, 0, d, gathered.from(top, 0));
      for (int64_t k = 0; k < (for_labels && !few) * d; k += kPanel) {
        const int64_t end = smaller(d, k + kPanel);
        right_factor(in, mine, end - k, {region_panels + k * regions_deep + above * kPanel, kPanel},
                     [&](int64_t i, int64_t length, Tile to) {
                       gather(top + i, top + i + length, k, end, to);
                     });
      }
      if (!plan.table) {
        const Tile left = to_score.from(top, 0);
        gather(top, bottom, 0, d, left);
        if (in.in_pairs) pair_columns(left, mine, d, left);
        panels.score(left, mine, 0, n, own_slopes, worker);
      }
      for (int64_t i = top; i < bottom; ++i) {
        if (plan.table) pack(row_major(plan.table + own[i] * n, n), 1, n, slopes.from(i, 0));
        to_slopes(slopes.row(i), plan, own[i] / in.r, own[i] % in.r);
        if (n % 2) slopes.row(i)[n] = 0;  // the last one's partner
      }
      if (in.in_pairs && for_labels) pair_rows(own_slopes, mine, n, by_label.from(above, 0));
      if (in.in_pairs && for_regions) pair_columns(own_slopes, mine, n, own_slopes);
      if (!for_regions || few) return;
      multiply_panels(own_slopes, label_panels, labels_deep, mine, n, pulls.from(top, 0),
                      Into::overwrite);
      scatter(top, bottom, 0, d);
    });
    team.run_ranges((for_regions && few) * d, slab, [&](int64_t left, int64_t right, int worker) {
      const FlushTinyNumbers flush;
      const Tile block{label_blocks[worker], padded_stride(slab)};
      for (int64_t first = 0; first < n; first += kPanel) {
        const int64_t depth = smaller(kPanel, n - first);
        read_labels(in, first, depth, left, right - left, block);
        if (in.in_pairs) pair_rows(block, depth, right - left, block);
        product(in, slopes.from(0, floats_for(in, first)), block, count, right - left, depth,
                pulls.from(0, left), first ? Into::add : Into::overwrite);
      }
      scatter(0, count, left, right);
    });
    if (few && for_labels && in.in_pairs) pair_rows(gathered, count, d, gathered);
    // A shallow product is bound by its writes, which are quicker to a few whole rows at a time.
    team.run_ranges(for_labels * n, few ? 6 : kStrip, [&](int64_t first, int64_t end, int worker) {
      const FlushTinyNumbers flush;
      const Output result = plan.labels_gradient.from(first, 0);
      float* own_sums = static_cast<float*>(result.data);
      if (is_staged) own_sums = in_passes ? staged[0] + first * width : staged[worker];
      const Tile sums{own_sums, width};
      const Matrix left = transposed(by_label.from(0, first));
      if (few) {
        product(in, left, gathered, end - first, d, count, sums);
      } else {
        multiply_panels(left, region_panels, regions_deep, end - first, count, sums,
                        done ? Into::add : Into::overwrite);
      }
      if (is_staged && done + count == winner_count) write(sums, end - first, d, result);
    });
  }
}

}  // namespace fastmlr::FASTMLR_ISA
