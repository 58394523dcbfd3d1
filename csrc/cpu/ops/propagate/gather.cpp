// Sparse propagation over a label graph. The backward pass is the same gather over its transpose.
//
// The gather is bound by cache bandwidth, so the features go through in slabs of a few columns:
// a packed slab stays in cache while all the edges read it.
#include "cpu/common/schedule.h"
#include "cpu/ops/propagate/plan.h"
#include "cpu/ops/propagate/signs.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int kSlab = kLanes == 4 ? 32 : 64;  // columns, in whole sign words
constexpr int64_t kRows = 48;
// A longer run of edges is summed piece by piece, so that a label that is everyone's neighbour
// neither holds up one thread nor loses digits.
constexpr int64_t kPiece = 512;
constexpr int64_t kLargestDense = 1024;
constexpr int64_t kFewNeighbours = 4;       // up to this k, packing costs more than it saves
constexpr int64_t kCachedFloats = 1 << 18;  // a larger slab is unlikely to stay in the L2 cache
constexpr int64_t kEdgesAhead = 16;

struct Edge {
  uint32_t source;
  float weight;
};

// Each output row's edges, for the graph or for its transpose.
struct Graph {
  int64_t k;
  const int64_t* offsets;  // null: every row has k edges
  Edge* edges;             // with kEdgesAhead more after the last

  int64_t begin(int64_t row) const { return offsets ? offsets[row] : row * k; }
};

// Writes edges begin to end - 1, and returns whether all their sources are labels.
bool list_edges(const PropagatePlan& plan, int64_t begin, int64_t end, Edge* __restrict edges) {
  const float* values = plan.values;
  if (plan.direction == Direction::backward) {
    const int64_t* positions = plan.transpose.edges;
    const uint64_t per_slot = UINT64_MAX / plan.k;  // divides by k exactly, while n k² < 2⁶⁴
    for (int64_t at = begin; at < end; ++at) {
      const auto row =
          static_cast<__uint128_t>(static_cast<uint64_t>(positions[at] + 1)) * per_slot >> 64;
      edges[at - begin] = {static_cast<uint32_t>(row), values[positions[at]]};
    }
    return true;
  }
  const int64_t* indices = plan.indices;
  for (int64_t at = begin; at < end; ++at)
    edges[at - begin] = {static_cast<uint32_t>(indices[at]), values[at]};
  return all_below(indices + begin, end - begin, plan.n);
}

// out = Σ weight · read(edge, column), for a row of `vectors` vectors.
template <int vectors, typename Read>
FASTMLR_INLINE void gather(const Edge* edge, const Edge* end, Read read, float* out) {
  constexpr int kChains = vectors < 4 ? 4 / vectors : 1;  // one short sum would wait for itself
  Vec sums[kChains][vectors] = {};
  const auto add = [&](int chain) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) sums[chain][v] += edge->weight * read(edge, v * kLanes);
    ++edge;
  };
  while (end - edge >= kChains) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) add(chain);
  }
  while (kChains > 1 && edge < end) add(0);
#pragma GCC unroll 8
  for (int v = 0; v < vectors; ++v) {
#pragma GCC unroll 4
    for (int chain = 1; chain < kChains; ++chain) sums[0][v] += sums[chain][v];
    store(out + v * kLanes, sums[0][v]);
  }
}

template <int vectors, bool look_ahead = false>
FASTMLR_INLINE void gather_slab(const Edge* begin, const Edge* end, const float* slab, float* out) {
  constexpr int64_t kWidth = vectors * kLanes;
  const auto read = [=](const Edge* edge, int column) __attribute__((always_inline)) {
    if (look_ahead && column % 16 == 0)
      prefetch(slab, edge[kEdgesAhead].source * kWidth + column, 1);
    return load(slab + edge->source * kWidth + column);
  };
  gather<vectors>(begin, end, read, out);
}

// Pieces lie at multiples of kPiece in the edge list. These are the ones within [begin, end).
std::pair<int64_t, int64_t> pieces_within(int64_t begin, int64_t end) {
  return {ceil_div(begin, kPiece), end / kPiece};
}

// `destination` is fetched on the way, where the gather hides its latency.
template <int vectors, bool look_ahead>
__attribute__((noinline)) void gather_rows(const Graph graph, int64_t top, int64_t bottom,
                                           const float* slab, const float* piece_sums, Tile out,
                                           Tile destination) {
  for (int64_t row = top; row < bottom; ++row) {
    prefetch(destination.data, row * destination.stride, vectors * kLanes);
    const int64_t begin = graph.begin(row), end = graph.begin(row + 1);
    const auto [first, last] = pieces_within(begin, end);
    float* target = out.row(row - top);
    if (first >= last) [[likely]] {
      gather_slab<vectors, look_ahead>(graph.edges + begin, graph.edges + end, slab, target);
      continue;
    }
    float head[kSlab], tail[kSlab];
    gather_slab<vectors>(graph.edges + begin, graph.edges + first * kPiece, slab, head);
    gather_slab<vectors>(graph.edges + last * kPiece, graph.edges + end, slab, tail);
    for (int c = 0; c < vectors * kLanes; ++c) {
      double total = double{head[c]} + tail[c];
      for (int64_t piece = first; piece < last; ++piece) total += piece_sums[piece * kSlab + c];
      target[c] = static_cast<float>(total);
    }
  }
}

bool all_finite(const float* values, int64_t count) {
  Mask finite = ~Mask{};
  for (int64_t at = 0; at < count; at += kLanes) finite &= load(values + at) * 0 == 0;
  return !to_bits(~finite);
}

// Activation, residual and output for a tile of A h that starts at [problem, row, column].
void finish(const PropagatePlan& plan, int64_t problem, int64_t row, int64_t column, int64_t rows,
            int64_t columns, Tile tile) {
  if (plan.activation == Activation::leaky && plan.direction == Direction::forward) {
    activate(tile, rows, columns, plan.slope, signs_at(plan, problem, row, column), plan.n);
  }
  if (plan.residual_mode == Residual::added) {
    alignas(64) float residual[kRows * kSlab];
    pack(shifted(plan.residual, problem, row, column), rows, columns, {residual, tile.stride});
    for (int64_t at = 0; at < rows * tile.stride; ++at) tile.data[at] += residual[at];
  }
  float* out = plan.out + problem * plan.n * plan.d;
  if (plan.layout == Layout::labels_last) {
    copy(transposed(tile), columns, rows, Tile{out, plan.n}.from(column, row));
  } else {
    copy(tile, rows, columns, Tile{out, plan.d}.from(row, column));
  }
}

// One row of the result, from features where they lie. Long contiguous reads suit the prefetcher.
__attribute__((noinline)) void propagate_row(const PropagatePlan& plan, int64_t problem,
                                             int64_t row, const Edge* begin, const Edge* end) {
  constexpr int kVectors = 8;
  const int64_t stride = plan.h.row_stride, n = plan.n, d = plan.d;
  const float slope = plan.slope;
  float* out = plan.out + (problem * n + row) * d;
  for (int64_t column = 0; column < d; column += kVectors * kLanes) {
    const auto* h = static_cast<const float*>(plan.h.data) + problem * plan.h.batch_stride + column;
    const auto read = [=](const Edge* edge, int c) { return load(h + edge->source * stride + c); };
    with_constant<kVectors>(
        (d - column) / kLanes, [&](auto vectors) __attribute__((always_inline)) {
          if (plan.activation == Activation::none || plan.direction == Direction::forward)
            return gather<vectors()>(begin, end, read, out + column);
          const SignWord* signs = signs_at(plan, problem, 0, column);
          const auto read_scaled = [=](const Edge* edge, int c) {
            return scale_unset(signs[c / 32 * n + edge->source] >> c % 32, read(edge, c), slope);
          };
          gather<vectors()>(begin, end, read_scaled, out + column);
        });
  }
  if (plan.activation == Activation::leaky && plan.direction == Direction::forward)
    activate({out, d}, 1, d, slope, signs_at(plan, problem, row, 0), n);
  if (plan.residual_mode == Residual::none) return;
  const auto* residual = static_cast<const float*>(shifted(plan.residual, problem, row, 0).data);
  for (int64_t c = 0; c < d; c += kLanes) store(out + c, load(out + c) + load(residual + c));
}

// Whether rows can be read where they lie, and that beats packing slabs.
bool goes_by_rows(const PropagatePlan& plan) {
  if (plan.k > kFewNeighbours && plan.d > kSlab && plan.n * kSlab <= 4 * kCachedFloats)
    return false;
  if (!has_plain_rows(plan.h) ||
      (plan.residual_mode == Residual::added && !has_plain_rows(plan.residual)) ||
      plan.d % kLanes || plan.layout == Layout::labels_last)
    return false;
  const Graph graph{plan.k, plan.transpose.offsets, nullptr};
  for (int64_t row = 0; row < plan.n; ++row) {
    if (graph.begin(row + 1) - graph.begin(row) > kPiece) return false;
  }
  return true;
}

void propagate_by_rows(const PropagatePlan& plan, int threads) {
  const Graph graph{plan.k, plan.transpose.offsets, nullptr};
  const Team team{useful_threads(2.0 * plan.batch * plan.n * (plan.k + 4) * plan.d, threads)};
  std::atomic<bool> valid = true;
  const int64_t height = larger(1, kPiece / 2 / plan.k), strips = ceil_div(plan.n, height);
  team.run(plan.batch * strips, [&](int64_t task, int) {
    Edge edges[kPiece];
    const int64_t problem = task / strips, top = task % strips * height,
                  bottom = smaller(plan.n, top + height);
    for (int64_t row = top, next = top; row < bottom;) {  // as many rows as `edges` holds at a time
      const int64_t first = graph.begin(row);
      while (next < bottom && graph.begin(next + 1) - first <= kPiece) ++next;
      if (!list_edges(plan, first, graph.begin(next), edges)) return valid.store(false);
      for (; row < next; ++row) {
        propagate_row(plan, problem, row, edges + (graph.begin(row) - first),
                      edges + (graph.begin(row + 1) - first));
      }
    }
  });
  if (!valid) check_indices(plan.indices, plan.n, plan.k);
}

}  // namespace

void propagate(const PropagatePlan& plan, Context& context) {
  const int64_t n = plan.n, edge_count = n * plan.k, slab_count = ceil_div(plan.d, kSlab);
  const int64_t widest = round_up(smaller(plan.d, kSlab), kLanes);
  const Batch batch(plan.batch * slab_count, 2.0 * (edge_count + 8 * n) * widest, context.threads);
  // With most edges present the register-tiled product wins, if there are columns to repay it.
  const bool dense = 2 * plan.k >= n && n <= kLargestDense && plan.batch * plan.d >= 2 * kSlab;
  if (!dense && goes_by_rows(plan)) {
    if (!context.sizing()) propagate_by_rows(plan, context.threads);
    return;
  }
  const Graph graph{plan.k, plan.transpose.offsets,
                    reserve<Edge>(context, edge_count + kEdgesAhead)};
  const Tile adjacency{reserve<float>(context, dense ? n * padded_stride(n) : 0), padded_stride(n)};
  int64_t* pieces = reserve<int64_t>(context, edge_count / kPiece);
  const Buffers<float> slabs(context, batch.slots, n * widest),
      piece_sums(context, batch.slots, edge_count / kPiece * kSlab);
  if (context.sizing()) return;

  std::atomic<bool> valid = true;
  std::memset(graph.edges + edge_count, 0, kEdgesAhead * sizeof(Edge));
  Team{batch.workers()}.run_ranges(
      n, larger(1, 8192 / plan.k), [&](int64_t top, int64_t bottom, int) {
        if (!list_edges(plan, graph.begin(top), graph.begin(bottom),
                        graph.edges + graph.begin(top)))
          valid = false;
        for (int64_t row = top; dense && valid && row < bottom; ++row) {
          float* weights = adjacency.row(row);
          std::memset(weights, 0, n * sizeof(float));
          for (int64_t at = graph.begin(row), end = graph.begin(row + 1); at < end; ++at) {
            weights[graph.edges[at].source] += graph.edges[at].weight;
          }
        }
      });
  if (!valid) check_indices(plan.indices, n, plan.k);
  int64_t piece_count = 0;
  for (int64_t row = 0; row < n; ++row) {
    const auto [first, last] = pieces_within(graph.begin(row), graph.begin(row + 1));
    for (int64_t piece = first; piece < last; ++piece) pieces[piece_count++] = piece;
  }

  batch.run([&](int64_t task, int slot, Team team) {
    const int64_t problem = task / slab_count, column = task % slab_count * kSlab;
    const int64_t columns = smaller(kSlab, plan.d - column);
    const Tile slab{slabs[slot], round_up(columns, kLanes)};
    // The product would spread a NaN to rows that have no edge to it.
    std::atomic<bool> use_product = dense;
    team.run_ranges(n, kRows, [&](int64_t top, int64_t bottom, int) {
      const Tile part = slab.from(top, 0);
      pack(shifted(plan.h, problem, top, column), bottom - top, columns, part);
      if (plan.activation == Activation::leaky && plan.direction == Direction::backward) {
        apply_signs(part, bottom - top, columns, plan.slope, signs_at(plan, problem, top, column),
                    n);
      }
      if (dense && !all_finite(part.data, (bottom - top) * slab.stride)) use_product = false;
    });

    with_constant<kSlab / kLanes>(slab.stride / kLanes, [&](auto vectors) {
      team.run(use_product ? 0 : piece_count, [&](int64_t listed, int) {
        const Edge* first = graph.edges + pieces[listed] * kPiece;
        gather_slab<vectors()>(first, first + kPiece, slab.data,
                               piece_sums[slot] + pieces[listed] * kSlab);
      });
      team.run_ranges(n, kRows, [&](int64_t top, int64_t bottom, int) {
        alignas(64) float sums[kRows * kSlab];
        const Tile tile{sums, slab.stride};
        const Tile destination{plan.out + problem * n * plan.d + column,
                               plan.layout == Layout::labels_last ? 0 : plan.d};
        if (use_product) {
          multiply(adjacency.from(top, 0), slab, bottom - top, columns, n, tile, Into::overwrite);
        } else {
          const auto run = n * slab.stride > kCachedFloats ? gather_rows<vectors(), true>
                                                           : gather_rows<vectors(), false>;
          run(graph, top, bottom, slab.data, piece_sums[slot], tile, destination);
        }
        finish(plan, problem, top, column, bottom - top, columns, tile);
      });
    });
  });
}

}  // namespace fastmlr::FASTMLR_ISA
