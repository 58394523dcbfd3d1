// The prior's gradient: through the weights to the kept similarities, then to the embeddings.
//
// With c_ij the gradient of cosine ij, u the unit embeddings and g_i = Σ_j (c_ij + c_ji) u_j,
// embedding i gets (g_i - (g_i · u_i) u_i) / ‖e_i‖. Neighbours point nearly the same way, so that
// difference cancels, and g is summed in double. It is rounded to float only once most of its part
// along u_i is gone.
#include "cpu/common/graph_indices.h"
#include "cpu/common/schedule.h"
#include "cpu/common/tile.h"
#include "cpu/ops/topk_prior/plan.h"
#include "cpu/ops/topk_prior/weights.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

void kept_gradient(const PriorBackwardPlan& plan, int64_t i, double* slopes, float* out) {
  const int64_t k = plan.k;
  const float *kept = plan.kept + i * k, *upstream = plan.upstream + i * k;
  const double sigma = weigh_row(kept, k, plan.weights, slopes);
  if (plan.weights.form == RowWeights::Form::softmax) {
    const double mean = sum_in_double(k, [&](int64_t j) { return upstream[j] * slopes[j]; });
    for (int64_t j = 1; j < k; ++j) slopes[j] *= (upstream[j] - mean) / plan.weights.tau;
  } else {
    for (int64_t j = 1; j < k; ++j) slopes[j] = upstream[j];
  }
  const double mean =
      sum_in_double(k - 1, [&](int64_t j) { return slopes[j + 1] * positive_part(kept[j + 1]); }) /
      sigma;
  out[0] = 0;
  for (int64_t j = 1; j < k; ++j) {
    out[j] = kept[j] <= 0 ? 0 : static_cast<float>(plan.weights.s / sigma * (slopes[j] - mean));
  }
}

constexpr int kSlabVectors = 8;  // of doubles
constexpr int64_t kSlab = kSlabVectors * kLanes / 2;

// c_ij or c_ji, and the j at the other end.
struct Edge {
  int32_t label;
  float slope;
};

// Each label's edges in both directions, without those whose slope is 0.
struct Neighbourhoods {
  Transpose transpose;
  Edge* edges;
  int32_t* counts;
  double* along;  // about g_i · u_i, from the kept cosines

  Edge* of(int64_t i, int64_t k) const { return edges + i * k + transpose.offsets[i]; }
};

void list_edges(const PriorBackwardPlan& plan, const float* slopes, const Neighbourhoods& lists,
                int64_t i) {
  const int64_t k = plan.k;
  Edge* edges = lists.of(i, k);
  int32_t count = 0;
  double along = 0;
  const auto add = [&](int64_t slot, int64_t label) {
    edges[count] = {static_cast<int32_t>(label), slopes[slot]};
    count += slopes[slot] != 0;
    along += double{slopes[slot]} * plan.kept[slot];
  };
  for (int64_t slot = i * k; slot < (i + 1) * k; ++slot) add(slot, plan.indices[slot]);
  const double per_slot = 1.0 / k;
  for (int64_t at = lists.transpose.offsets[i]; at < lists.transpose.offsets[i + 1]; ++at) {
    const int64_t slot = lists.transpose.edges[at];
    add(slot, static_cast<int64_t>((slot + 0.5) * per_slot));  // slot / k, without a slow division
  }
  lists.counts[i] = count, lists.along[i] = along;
}

// Some columns of g_i less most of its part along u_i. `slab` holds them for all the embeddings.
void gather_row(const Neighbourhoods& lists, int64_t i, int64_t k, const double* scales,
                const float* slab, int64_t columns, float* out) {
  Doubles sums[kSlabVectors] = {};
  const auto add = [&](int64_t label, double slope) __attribute__((always_inline)) {
    const double weight = slope * scales[label];
#pragma GCC unroll 8
    for (int v = 0; v < kSlabVectors; ++v) {
      sums[v] += weight * load_as_doubles(slab + label * kSlab + v * kLanes / 2);
    }
  };
  prefetch(out, 0, columns);
  const Edge* edge = lists.of(i, k);
  for (const Edge* end = edge + lists.counts[i]; edge < end; ++edge) add(edge->label, edge->slope);
  add(i, -lists.along[i]);
  double totals[kSlab];
#pragma GCC unroll 8
  for (int v = 0; v < kSlabVectors; ++v) {
    const Doubles total = sums[v];
    std::memcpy(totals + v * kLanes / 2, &total, sizeof total);
  }
  for (int64_t c = 0; c < columns; ++c) out[c] = static_cast<float>(totals[c]);
}

// Takes the rest of the part along u_i out of `row`, and divides by ‖e_i‖.
void finish_row(const float* own, double scale, int64_t d, float* __restrict row) {
  const double along = precise_dot(row, own, d) * scale * scale;
  for (int64_t c = 0; c < d; ++c) row[c] = static_cast<float>(scale * (row[c] - along * own[c]));
}

void gather_gradient(const PriorBackwardPlan& plan, const float* slopes, Team team,
                     Context& context) {
  const int64_t n = plan.n, d = plan.d, k = plan.k;
  // The gather is bound by the caches, so the embeddings go through it in slabs of a few columns.
  const Batch slabs(ceil_div(d, kSlab), 8.0 * n * k * kSlab, context.threads);
  const Buffers<float> packed(context, slabs.slots, n * kSlab);
  double* scales = reserve<double>(context, n);
  int64_t *offsets = reserve<int64_t>(context, n + 1), *slots = reserve<int64_t>(context, n * k);
  const Neighbourhoods lists{{offsets, slots},
                             reserve<Edge>(context, 2 * n * k),
                             reserve<int32_t>(context, n),
                             reserve<double>(context, n)};
  if (context.sizing()) return;

  transpose_graph(plan.indices, n, k, offsets, slots);
  team.run_ranges(n, 16, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) {
      list_edges(plan, slopes, lists, i);
      scales[i] = inverse_norm(plan.embeddings + i * d, d);
    }
  });
  slabs.run([&](int64_t number, int slot, Team gatherers) {
    const int64_t left = number * kSlab, columns = smaller(kSlab, d - left);
    const Tile slab{packed[slot], kSlab};
    gatherers.run_ranges(n, 256, [&](int64_t begin, int64_t end, int) {
      if (columns < kSlab) std::memset(slab.row(begin), 0, (end - begin) * kSlab * sizeof(float));
      copy(row_major(plan.embeddings + begin * d + left, d), end - begin, columns,
           slab.from(begin, 0));
    });
    gatherers.run_ranges(n, 16, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        gather_row(lists, i, k, scales, slab.data, columns, plan.gradient + i * d + left);
      }
    });
  });
  team.run_ranges(n, 16, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) {
      finish_row(plan.embeddings + i * d, scales[i], d, plan.gradient + i * d);
    }
  });
}

// Row i again in double, for a label whose neighbours are so nearly parallel to it that the product
// lost too many digits. `slopes` [n] is its row of C + Cᵀ.
void redo_row(const PriorBackwardPlan& plan, int64_t i, const float* slopes, const double* scales,
              double* __restrict total) {
  const int64_t d = plan.d;
  std::memset(total, 0, d * sizeof(double));
  for (int64_t j = 0; j < plan.n; ++j) {
    if (slopes[j] == 0) continue;
    const double weight = slopes[j] * scales[j];
    for (int64_t c = 0; c < d; ++c) total[c] += weight * plan.embeddings[j * d + c];
  }
  const float* own = plan.embeddings + i * d;
  const double scale = scales[i];
  const double along =
      sum_in_double(d, [=](int64_t c) { return total[c] * own[c]; }) * scale * scale;
  float* __restrict out = plan.gradient + i * d;
  for (int64_t c = 0; c < d; ++c) out[c] = static_cast<float>(scale * (total[c] - along * own[c]));
}

// g = (C + Cᵀ) U as a dense product in float, which wins where an eighth of all edges are present.
void multiply_gradient(const PriorBackwardPlan& plan, const float* slopes, Team team,
                       Context& context) {
  constexpr int64_t kDepth = 128, kColumns = 256;
  constexpr double kCancelled = 1e-3;  // a row's squared norm, as a share of its terms'
  const int64_t n = plan.n, d = plan.d, k = plan.k;
  const int64_t height = smaller(96, round_up(ceil_div(n, team.size), 6));
  const Tile matrix{reserve<float>(context, n * padded_stride(n)), padded_stride(n)};  // C
  const Tile unit{reserve<float>(context, n * padded_stride(d)), padded_stride(d)};
  double* scales = reserve<double>(context, n);
  const Buffers<float> strips(context, team.size, height * matrix.stride),
      products(context, team.size, height * padded_stride(kColumns));
  const Buffers<double> totals(context, team.size, d);
  if (context.sizing()) return;

  check_indices(plan.indices, n, k);
  team.run(n, [&](int64_t i, int) {
    std::memset(matrix.row(i), 0, matrix.stride * sizeof(float));
    for (int64_t at = i * k; at < (i + 1) * k; ++at) matrix.row(i)[plan.indices[at]] += slopes[at];
    scales[i] = inverse_norm(plan.embeddings + i * d, d);
    store(unit.row(i) + round_up(d, kLanes) - kLanes, Vec{});
    multiply_row(plan.embeddings + i * d, scales[i], d, unit.row(i));
  });
  team.run_ranges(n, height, [&](int64_t top, int64_t bottom, int worker) {
    const int64_t rows = bottom - top;
    const Tile strip{strips[worker], matrix.stride},
        product{products[worker], padded_stride(kColumns)};
    pack(transposed(matrix.from(0, top)), rows, n, strip);
    add_tile(matrix.from(top, 0), rows, n, strip);
    for (int64_t left = 0; left < d; left += kColumns) {
      const int64_t columns = smaller(kColumns, d - left);
      for (int64_t p = 0; p < n; p += kDepth) {
        const int64_t depth = smaller(kDepth, n - p);
        Prefetcher prefetcher(rows * columns * depth);
        if (p + depth < n)
          prefetcher.add(unit.from(p + depth, left), smaller(kDepth, n - p - depth), columns);
        multiply(strip.from(0, p), unit.from(p, left), rows, columns, depth, product,
                 p == 0 ? Into::overwrite : Into::add, &prefetcher);
      }
      copy(product, rows, columns, Tile{plan.gradient, d}.from(top, left));
    }
    for (int64_t i = top; i < bottom; ++i) {
      float* out = plan.gradient + i * d;
      finish_row(plan.embeddings + i * d, scales[i], d, out);
      const float* terms = strip.row(i - top);
      const double before = precise_dot(terms, terms, n) * scales[i] * scales[i];
      if (precise_dot(out, out, d) < kCancelled * before)
        redo_row(plan, i, terms, scales, totals[worker]);
    }
  });
}

}  // namespace

void prior_backward(const PriorBackwardPlan& plan, Context& context) {
  const int64_t n = plan.n, k = plan.k;
  const bool embedded = plan.source == Source::embeddings;
  const Team team{useful_threads(n * (256.0 * k + 16 * plan.d), context.threads)};
  const Buffers<double> scratch(context, team.size, round_up(k, kLanes));
  float* slopes = embedded ? reserve<float>(context, n * k) : plan.gradient;
  if (!context.sizing()) {
    team.run(
        n, [&](int64_t i, int worker) { kept_gradient(plan, i, scratch[worker], slopes + i * k); });
  }
  if (embedded) (8 * k >= n ? multiply_gradient : gather_gradient)(plan, slopes, team, context);
}

}  // namespace fastmlr::FASTMLR_ISA
