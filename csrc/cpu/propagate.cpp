// Sparse propagation over a label graph, and its two gradients.
//
// The gather is bound by cache bandwidth, so the features go through in slabs of a few columns:
// a packed slab stays in cache while all the edges read it. The backward pass is the same gather
// over the transposed graph.
#include "kernels.h"
#include "rows.h"
#include "schedule.h"
#include "tile.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int kSlab = kLanes == 16 ? 64 : 32;  // columns, in whole sign words
constexpr int64_t kRows = 48;
// A longer run of edges is summed piece by piece, so that a label that is everyone's neighbour
// neither holds up one thread nor loses digits.
constexpr int64_t kPiece = 512;
constexpr int64_t kLargestDense = 1024;

struct Edge {
  uint32_t source;
  float weight;
};

// Each output row's edges, for the graph or for its transpose.
struct Graph {
  int64_t k;
  const int64_t* offsets;  // null: every row has k edges
  Edge* edges;

  int64_t begin(int64_t row) const { return offsets ? offsets[row] : row * k; }
};

void list_edges(const Propagate& job, int64_t begin, int64_t end, Edge* edges) {
  if (!job.transpose.edges) {
    for (int64_t at = begin; at < end; ++at) {
      edges[at] = {static_cast<uint32_t>(job.indices[at]), job.values[at]};
    }
    return;
  }
  const double per_slot = 1.0 / job.k;  // (edge + ½) / k is too far from a whole number to misround
  for (int64_t at = begin; at < end; ++at) {
    const int64_t edge = job.transpose.edges[at];
    edges[at] = {static_cast<uint32_t>((edge + 0.5) * per_slot), job.values[edge]};
  }
}

// out = Σ weight · slab[source], where a slab row is `vectors` long.
template <int vectors>
FASTMLR_INLINE void gather(const Edge* begin, const Edge* end, const float* slab, float* out) {
  Vec sums[vectors] = {};
  for (const Edge* edge = begin; edge < end; ++edge) {
    const float* source = slab + uint64_t{edge->source} * (vectors * kLanes);
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) sums[v] += edge->weight * load(source + v * kLanes);
  }
#pragma GCC unroll 8
  for (int v = 0; v < vectors; ++v) store(out + v * kLanes, sums[v]);
}

// Pieces lie at multiples of kPiece in the edge list. These are the ones within [begin, end).
std::pair<int64_t, int64_t> pieces_within(int64_t begin, int64_t end) {
  return {ceil_div(begin, kPiece), end / kPiece};
}

template <int vectors>
void gather_rows(const Graph& graph, int64_t top, int64_t bottom, const float* slab,
                 const float* piece_sums, Tile out, Tile destination) {
  for (int64_t row = top; row < bottom; ++row) {
    prefetch(destination.data, row * destination.stride, vectors * kLanes);  // hidden by the gather
    const int64_t begin = graph.begin(row), end = graph.begin(row + 1);
    const auto [first, last] = pieces_within(begin, end);
    float* target = out.row(row - top);
    if (first >= last) [[likely]] {
      gather<vectors>(graph.edges + begin, graph.edges + end, slab, target);
      continue;
    }
    float head[kSlab], tail[kSlab];
    gather<vectors>(graph.edges + begin, graph.edges + first * kPiece, slab, head);
    gather<vectors>(graph.edges + last * kPiece, graph.edges + end, slab, tail);
    for (int c = 0; c < vectors * kLanes; ++c) {
      double total = double{head[c]} + tail[c];
      for (int64_t piece = first; piece < last; ++piece) total += piece_sums[piece * kSlab + c];
      target[c] = static_cast<float>(total);
    }
  }
}

// The sign word of [problem, row, column]. Those of the following rows come next.
template <typename Job>
auto* signs_at(const Job& job, int64_t problem, int64_t row, int64_t column) {
  return job.signs + (problem * ceil_div(job.d, 32) + column / 32) * job.n + row;
}

void activate(Tile tile, int64_t rows, int64_t columns, float slope, SignWord* signs, int64_t n) {
  for (int64_t first = 0; first < columns; first += 32, signs += n) {
    const int64_t count = smaller(32, columns - first);
    for (int64_t row = 0; row < rows; ++row) {
      SignWord word = 0;
      for (int64_t c = 0; c < count; c += kLanes) {
        float* at = tile.row(row) + first + c;
        const Vec x = load(at);
        word |= to_bits(x > 0) << c;
        store(at, x > 0 ? x : slope * x);
      }
      signs[row] = word;
    }
  }
}

void apply_signs(Tile tile, int64_t rows, int64_t columns, float slope, const SignWord* signs,
                 int64_t n) {
  for (int64_t first = 0; first < columns; first += 32, signs += n) {
    const int64_t count = smaller(32, columns - first);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = 0; c < count; c += kLanes) {
        float* at = tile.row(row) + first + c;
        store(at, from_bits(signs[row] >> c) ? load(at) : slope * load(at));
      }
    }
  }
}

bool all_finite(const float* values, int64_t count) {
  Mask finite = ~Mask{};
  for (int64_t at = 0; at < count; at += kLanes) finite &= load(values + at) * 0 == 0;
  return !to_bits(~finite);
}

// Activation, residual and output for a tile of A h that starts at [problem, row, column].
void finish(const Propagate& job, int64_t problem, int64_t row, int64_t column, int64_t rows,
            int64_t columns, Tile tile) {
  if (job.signs && !job.transpose.edges) {
    activate(tile, rows, columns, job.slope, signs_at(job, problem, row, column), job.n);
  }
  if (job.residual.data) {
    alignas(64) float residual[kRows * kSlab];
    pack(shifted(job.residual, problem, row, column), rows, columns, {residual, tile.stride});
    for (int64_t at = 0; at < rows * tile.stride; ++at) tile.data[at] += residual[at];
  }
  float* out = job.out + problem * job.n * job.d;
  if (job.labels_last) {
    copy(transposed(tile), columns, rows, Tile{out, job.n}.from(column, row));
  } else {
    copy(tile, rows, columns, Tile{out, job.d}.from(row, column));
  }
}

}  // namespace

void propagate(const Propagate& job, Context& context) {
  const int64_t n = job.n, edge_count = n * job.k, slab_count = ceil_div(job.d, kSlab);
  const int64_t widest = round_up(smaller(job.d, kSlab), kLanes);
  const Batch batch(job.batch * slab_count, 2.0 * (edge_count + 8 * n) * widest, context.threads);
  // With most edges present the register-tiled product wins, if there are columns to repay it.
  const bool dense = 2 * job.k >= n && n <= kLargestDense && job.batch * job.d >= kSlab;
  const Graph graph{job.k, job.transpose.offsets, reserve<Edge>(context, edge_count)};
  const Tile adjacency{reserve<float>(context, dense ? n * padded_stride(n) : 0), padded_stride(n)};
  int64_t* pieces = reserve<int64_t>(context, edge_count / kPiece);
  const Buffers<float> slabs(context, batch.slots, n * widest),
      piece_sums(context, batch.slots, edge_count / kPiece * kSlab);
  if (!context.workspace) return;

  if (!job.transpose.edges) check_indices(job.indices, n, job.k);
  Team{batch.workers()}.run_ranges(
      n, larger(1, 8192 / job.k), [&](int64_t top, int64_t bottom, int) {
        list_edges(job, graph.begin(top), graph.begin(bottom), graph.edges);
        for (int64_t row = top; dense && row < bottom; ++row) {
          std::memset(adjacency.row(row), 0, n * sizeof(float));
          for (int64_t at = graph.begin(row); at < graph.begin(row + 1); ++at) {
            adjacency.row(row)[graph.edges[at].source] += graph.edges[at].weight;
          }
        }
      });
  int64_t piece_count = 0;
  for (int64_t row = 0; row < n; ++row) {
    const auto [first, last] = pieces_within(graph.begin(row), graph.begin(row + 1));
    for (int64_t piece = first; piece < last; ++piece) pieces[piece_count++] = piece;
  }

  batch.run([&](int64_t task, int slot, Team team) {
    const int64_t problem = task / slab_count, column = task % slab_count * kSlab;
    const int64_t columns = smaller(kSlab, job.d - column);
    const Tile slab{slabs[slot], round_up(columns, kLanes)};
    // The product would spread a NaN to rows that have no edge to it.
    std::atomic<bool> use_product = dense;
    team.run_ranges(n, kRows, [&](int64_t top, int64_t bottom, int) {
      const Tile part = slab.from(top, 0);
      pack(shifted(job.h, problem, top, column), bottom - top, columns, part);
      if (job.signs && job.transpose.edges) {
        apply_signs(part, bottom - top, columns, job.slope, signs_at(job, problem, top, column), n);
      }
      if (dense && !all_finite(part.data, (bottom - top) * slab.stride)) use_product = false;
    });

    with_constant<kSlab / kLanes>(slab.stride / kLanes, [&](auto vectors) {
      team.run(use_product ? 0 : piece_count, [&](int64_t listed, int) {
        const Edge* first = graph.edges + pieces[listed] * kPiece;
        gather<vectors()>(first, first + kPiece, slab.data,
                          piece_sums[slot] + pieces[listed] * kSlab);
      });
      team.run_ranges(n, kRows, [&](int64_t top, int64_t bottom, int) {
        alignas(64) float sums[kRows * kSlab];
        const Tile tile{sums, slab.stride};
        const Tile destination{job.out + problem * n * job.d + column, job.labels_last ? 0 : job.d};
        if (use_product) {
          multiply(adjacency.from(top, 0), slab, bottom - top, columns, n, tile, Into::overwrite);
        } else {
          gather_rows<vectors()>(graph, top, bottom, slab.data, piece_sums[slot], tile,
                                 destination);
        }
        finish(job, problem, top, column, bottom - top, columns, tile);
      });
    });
  });
}

// gradient[i, slot] = Σ over the batch of (upstream[i], scaled by its slopes) · h[indices[i, slot]]
void edge_gradient(const EdgeGradient& job, Context& context) {
  constexpr int64_t kColumns = 512, kHeight = 16;
  const int64_t n = job.n, d = job.d, k = job.k, stride = padded_stride(smaller(d, kColumns));
  const Team team{useful_threads(4.0 * job.batch * n * k * (d + 16), context.threads)};
  const Buffers<float> tiles(context, team.size, kHeight * stride);
  const Buffers<double> totals(context, team.size, kHeight * k);
  if (!context.workspace) return;

  check_indices(job.indices, n, k);
  team.run_ranges(n, kHeight, [&](int64_t top, int64_t bottom, int worker) {
    const int64_t rows = bottom - top;
    const Tile tile{tiles[worker], stride};
    const int64_t* indices = job.indices + top * k;
    double* total = totals[worker];
    std::memset(total, 0, rows * k * sizeof(double));
    for (int64_t problem = 0; problem < job.batch; ++problem) {
      for (int64_t column = 0; column < d; column += kColumns) {
        const int64_t columns = smaller(kColumns, d - column);
        const float* h = job.h + problem * n * d + column;
        pack(shifted(job.upstream, problem, top, column), rows, columns, tile);
        if (job.signs) {
          apply_signs(tile, rows, columns, job.slope, signs_at(job, problem, top, column), n);
        }
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t edge = row * k; edge < (row + 1) * k; ++edge) {
            total[edge] += dot(tile.row(row), h + indices[edge] * d, columns);
          }
        }
      }
    }
    for (int64_t edge = 0; edge < rows * k; ++edge) {
      job.gradient[top * k + edge] = static_cast<float>(total[edge]);
    }
  });
}

}  // namespace fastmlr::FASTMLR_ISA
