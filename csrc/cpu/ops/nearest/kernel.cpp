// The k nearest codebook rows. Products of centred rows rule most candidates out; those that a
// product cannot rank, and the k that remain, are measured by direct differences.
//
// A cost is a squared Euclidean distance, between unit vectors for the cosine metric.
#include "cpu/common/rows.h"
#include "cpu/common/select.h"
#include "cpu/common/tile.h"
#include "cpu/ops/nearest/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kQueries = 96, kBlock = 256;
constexpr int64_t kFewQueries = 8;  // for these, packing the codebook costs more than it saves
// As shares of ‖q‖² + ‖c‖²: more than a product's rounding error, and the cost below which that
// error would matter.
constexpr float kSlack = 1e-5f, kNear = 1.0f / 64;

// Rows with their scales: 1 / ‖row‖ for the cosine metric, and absent for the Euclidean one.
struct Rows {
  const float* data;
  int64_t d;
  double* scales;

  const float* row(int64_t i) const { return data + i * d; }
  double scale(int64_t i) const { return scales ? scales[i] : 1; }
};

FASTMLR_INLINE float exact_cost(const Rows& queries, int64_t i, const Rows& codebook, int64_t j) {
  const float *query = queries.row(i), *code = codebook.row(j);
  if (!queries.scales) return squared_distance(query, code, queries.d);
  const double query_scale = queries.scales[i], code_scale = codebook.scales[j];
  if (query_scale == 0 || code_scale == 0) return 2 + 0 * dot(query, code, queries.d);  // or NaN
  const double ratio = code_scale / query_scale;  // exactly 1 for equal rows
  const double square = sum_in_double(queries.d, [=](int64_t c) {
    const double gap = query[c] - ratio * code[c];
    return gap * gap;
  });
  return static_cast<float>(square * query_scale * query_scale);
}

// For each column, the sampled value closest to the sample's mean. Unlike the mean itself, it
// keeps whole numbers whole, and so their ties exact.
void find_centre(const Rows& codebook, int64_t n, double* __restrict centre,
                 double* __restrict mean) {
  const int64_t count = smaller(n, 32), d = codebook.d;
  const auto for_each_value = [&](auto visit) {
    for (int64_t sample = 0; sample < count; ++sample) {
      const int64_t j = sample * n / count;
      const double scale = codebook.scale(j);
      for (int64_t c = 0; c < d; ++c) visit(c, codebook.row(j)[c] * scale);
    }
  };
  for (int64_t c = 0; c < d; ++c) centre[c] = mean[c] = 0;
  for_each_value([&](int64_t c, double x) { mean[c] += x - x == 0 ? x / count : 0; });
  for_each_value([&](int64_t c, double x) {
    centre[c] = std::abs(x - mean[c]) < std::abs(centre[c] - mean[c]) ? x : centre[c];
  });
}

// Writes row i, scaled and centred, and returns its squared norm.
float centre_row(const Rows& rows, int64_t i, const double* centre, float* __restrict centred) {
  const double scale = rows.scale(i);
  const float* row = rows.row(i);
  for (int64_t c = 0; c < rows.d; ++c) centred[c] = static_cast<float>(row[c] * scale - centre[c]);
  // The zero vector has cosine 0 with everything, as if it were a unit vector on an extra axis.
  return dot(centred, centred, rows.d) + (scale == 0);
}

// Not inlined, and with its own copy of the selection, so that all it needs stays in registers.
__attribute__((noinline)) void offer_tile(const Selection selection, int64_t slot,
                                          const float* dots, float norm, const float* code_norms,
                                          int64_t columns, int64_t j, auto exact) {
  const Vec bound = splat(selection.bounds()[slot] - (1 - kSlack) * norm);
  for_each_survivor(
      columns,
      [&](int64_t c) { return (1 - kSlack) * load(code_norms + c) - 2 * load(dots + c) > bound; },
      [&](int64_t c) {
        const float norms = norm + code_norms[c], cost = norms - 2 * dots[c];
        selection.offer(slot, cost > kNear * norms ? cost : exact(j + c), j + c);
      });
}

}  // namespace

void nearest(const NearestPlan& plan, Context& context) {
  const int64_t n = plan.n, d = plan.d, k = plan.k;
  const bool cosine = plan.metric == Metric::cosine;
  const bool packed = plan.query_count > kFewQueries;
  const Team team{useful_threads(1.0 * (plan.query_count + 8) * n * (d + 8), context.threads)};
  const int64_t rounds = ceil_div(plan.query_count, kQueries * team.size);
  const int64_t height = ceil_div(plan.query_count, rounds * team.size);  // queries in a task
  const int64_t width = smaller(kBlock, round_up(n, kLanes));  // codebook rows in a block
  const int64_t stride = padded_stride(d), block_stride = padded_stride(width);
  const int64_t strip = larger(height, kLanes);

  const auto scales = [&](int64_t count) {
    return cosine ? reserve<double>(context, count) : nullptr;
  };
  const Rows queries{plan.queries, d, scales(plan.query_count)},
      codebook{plan.codebook, d, scales(n)};
  double *centre = reserve<double>(context, d), *mean = reserve<double>(context, d);
  const Buffers<float> transposed_blocks(context, packed ? ceil_div(n, width) : 0,
                                         d * block_stride),
      centred(context, team.size, packed ? strip * stride : 0),
      dots(context, team.size, packed ? height * block_stride : 0);
  float* code_norms = reserve<float>(context, round_up(n, kLanes));
  const int64_t slots = round_up(height, 16);  // a worker's share of the selection: whole lines
  const Selection selection(context, team.size * slots, n, k);
  if (context.sizing()) return;

  if (cosine) {
    team.run_ranges(n, kBlock, [&](int64_t begin, int64_t end, int) {
      for (int64_t j = begin; j < end; ++j) codebook.scales[j] = inverse_norm(codebook.row(j), d);
    });
  }
  if (packed) {
    find_centre(codebook, n, centre, mean);
    store(code_norms + round_up(n, kLanes) - kLanes, Vec{});
    team.run_ranges(n, width, [&](int64_t begin, int64_t end, int worker) {
      const Tile rows{centred[worker], stride},
          block{transposed_blocks[begin / width], block_stride};
      for (int64_t j = begin; j < end; j += kLanes) {
        const int64_t count = smaller(kLanes, end - j);
        for (int64_t r = 0; r < count; ++r) {
          code_norms[j + r] = centre_row(codebook, j + r, centre, rows.row(r));
        }
        pack(transposed(rows), d, count, block.from(0, j - begin));
      }
    });
  }

  team.run_ranges(plan.query_count, height, [&](int64_t begin, int64_t end, int worker) {
    const int64_t count = end - begin, slot = worker * slots;
    const auto exact = [&](int64_t r, int64_t j) {
      return exact_cost(queries, begin + r, codebook, j);
    };
    selection.reset(slot, slot + count);
    for (int64_t i = begin; cosine && i < end; ++i) {
      queries.scales[i] = inverse_norm(queries.row(i), d);
    }
    if (packed) {
      const Tile rows{centred[worker], stride}, tile{dots[worker], block_stride};
      float norms[kQueries];
      for (int64_t r = 0; r < count; ++r) {
        norms[r] = centre_row(queries, begin + r, centre, rows.row(r));
        // A zero query ties with every row. A NaN here sends all its pairs to exact_cost.
        if (queries.scale(begin + r) == 0) norms[r] = NAN;
      }
      for (int64_t j = 0; j < n; j += width) {
        const int64_t columns = smaller(width, n - j);
        multiply(rows, row_major(transposed_blocks[j / width], block_stride), count, columns, d,
                 tile, Into::overwrite);
        for (int64_t r = 0; r < count; ++r) {
          offer_tile(selection, slot + r, tile.row(r), norms[r], code_norms + j, columns, j,
                     [&](int64_t code) { return exact(r, code); });
        }
      }
    } else {
      for (int64_t j = 0; j < n; ++j) {
        for (int64_t r = 0; r < count; ++r) {
          const float cost = exact(r, j);
          if (!(cost > selection.bounds()[slot + r])) selection.offer(slot + r, cost, j);
        }
      }
    }

    for (int64_t r = 0; r < count; ++r) {
      Key* keys = selection.best(slot + r);
      for (int64_t rank = 0; rank < k; ++rank) {
        const int64_t j = index_of(keys[rank]);
        if (rank + 2 < k) prefetch(codebook.row(index_of(keys[rank + 2])), 0, smaller(d, 256));
        const float cost = exact(r, j);
        keys[rank] = make_key(cosine ? cost / 2 : std::sqrt(cost), j);
      }
      sort_keys(keys, k);
      for (int64_t rank = 0; rank < k; ++rank) {
        plan.distances[(begin + r) * k + rank] = cost_of(keys[rank]);
        plan.indices[(begin + r) * k + rank] = index_of(keys[rank]);
      }
    }
  });
}

}  // namespace fastmlr::FASTMLR_ISA
