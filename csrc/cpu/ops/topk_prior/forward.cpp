// The top-k label prior, with no n × n matrix. Cosines are symmetric, so each tile of them is
// computed once and offered both to its rows and to its columns. A cost is a negated similarity.
#include "cpu/common/block_pairs.h"
#include "cpu/common/gram.h"
#include "cpu/common/tile.h"
#include "cpu/ops/topk_prior/plan.h"
#include "cpu/ops/topk_prior/selection.h"
#include "cpu/ops/topk_prior/weights.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kGivenRows = 16, kGivenColumns = 1024;  // a tile of a given similarity
// A kept cosine this small is recomputed in double: its sign decides whether the edge exists.
constexpr float kSmallCosine = 1e-3f;

// Offers similarities[0 : count] to `row` as labels first to first + count - 1, except itself.
FASTMLR_INLINE void offer_to_row(const Selection selection, int64_t row, const float* similarities,
                                 int64_t first, int64_t count) {
  const float* bound = selection.bounds() + row;  // it tightens on the way
  for_each_survivor(
      count, [&](int64_t c) { return load(similarities + c) < -*bound; },
      [&](int64_t c) {
        if (first + c != row) selection.offer(row, -similarities[c], first + c);
      });
}

// Offers `label` to rows first to first + count - 1.
FASTMLR_INLINE void offer_to_columns(const Selection selection, int64_t label,
                                     const float* similarities, int64_t first, int64_t count) {
  const float* bounds = selection.bounds() + first;
  for_each_survivor(
      count, [&](int64_t c) { return -load(similarities + c) > load(bounds + c); },
      [&](int64_t c) { selection.offer(first + c, -similarities[c], label); });
}

// Offers rows begin to end - 1 of a whole matrix of similarities.
void offer_rows(const Selection& selection, Matrix similarity, int64_t n, int64_t begin,
                int64_t end, Tile tile) {
  selection.reset(begin, end);
  for (int64_t j = 0; j < n; j += kGivenColumns) {
    const int64_t columns = smaller(kGivenColumns, n - j);
    pack(shifted(similarity, 0, begin, j), end - begin, columns, tile);
    for (int64_t i = begin; i < end; ++i)
      offer_to_row(selection, i, tile.row(i - begin), j, columns);
  }
}

// All the cosines of a few long embeddings.
Matrix short_cosines(const PriorPlan& plan, double* scales, Team team, Context& context) {
  const int64_t n = plan.n, d = plan.d;
  const ShortGram gram(context, n, d, team.size);
  if (context.sizing()) return {};
  team.run(n, [&](int64_t i, int) { scales[i] = inverse_norm(plan.embeddings + i * d, d); });
  const Tile cosines = gram.upper(team, [&](int64_t left, int64_t columns, Tile chunk) {
    for (int64_t i = 0; i < n; ++i)
      multiply_row(plan.embeddings + i * d + left, scales[i], columns, chunk.row(i));
  });
  mirror_upper(cosines, n);
  return cosines;
}

// The longest block for which the cache holds a pair of them, their tile and the next block of
// rows. Where none does, long blocks at least need the fewest reloads.
int64_t block_length(int64_t d, int64_t cache_bytes) {
  for (int64_t length = 256; length >= 128; length -= 64) {
    if ((3 * d + length) * length * 4 <= cache_bytes) return length;
  }
  return 192;
}

void select_cosines(const PriorPlan& plan, const Selection& selection, double* scales, Team team,
                    Context& context) {
  const int64_t d = plan.d;
  const Blocks blocks = Blocks::for_team(plan.n, block_length(d, context.cache_bytes), team.size);
  const int64_t block_stride = padded_stride(blocks.longest());
  const Tile unit{reserve<float>(context, plan.n * padded_stride(d)), padded_stride(d)};
  const Buffers<float> transposed_blocks(context, blocks.count(), d * block_stride),
      tiles(context, team.size, blocks.longest() * block_stride);
  if (context.sizing()) return;

  team.run(blocks.count(), [&](int64_t block, int) {
    const int64_t begin = blocks[block].start, end = begin + blocks[block].length;
    selection.reset(begin, end);
    for (int64_t i = begin; i < end; ++i) {
      const float* row = plan.embeddings + i * d;
      scales[i] = inverse_norm(row, d);
      multiply_row(row, scales[i], d, unit.row(i));
    }
    pack(transposed(unit.from(begin, 0)), d, end - begin, {transposed_blocks[block], block_stride});
  });

  blocks.for_each_pair(team, [&](BlockPair pair, BlockPair next, int worker) {
    const int64_t i = pair.rows.start, rows = pair.rows.length;
    const int64_t j = pair.columns.start, columns = pair.columns.length;
    const Tile tile{tiles[worker], block_stride},
        right{transposed_blocks[pair.columns.number], block_stride};
    Prefetcher prefetcher(rows * columns * d / (pair.diagonal() ? 2 : 1));
    if (next.rows.start != i) prefetcher.add(unit.from(next.rows.start, 0), next.rows.length, d);
    if (next.columns.start != j) {
      prefetcher.add(Tile{transposed_blocks[next.columns.number], block_stride}, d,
                     next.columns.length);
    }
    if (pair.diagonal()) {
      multiply_upper(unit.from(i, 0), right, rows, d, tile, Into::overwrite, &prefetcher);
      mirror_upper(tile, rows);
    } else {
      multiply(unit.from(i, 0), right, rows, columns, d, tile, Into::overwrite, &prefetcher);
    }
    for (int64_t r = 0; r < rows; ++r) {
      offer_to_row(selection, i + r, tile.row(r), j, columns);
      if (i != j) offer_to_columns(selection, i + r, tile.row(r), j, columns);
    }
  });
}

void write_row(const PriorPlan& plan, int64_t i, Key* neighbours, const double* scales,
               double* values) {
  const int64_t d = plan.d, k = plan.k;
  for (int64_t slot = 0; plan.source == Source::embeddings && slot < k - 1; ++slot) {
    if (!(std::abs(cost_of(neighbours[slot])) < kSmallCosine)) continue;
    const int64_t j = index_of(neighbours[slot]);
    const double cosine =
        precise_dot(plan.embeddings + i * d, plan.embeddings + j * d, d) * (scales[i] * scales[j]);
    neighbours[slot] = make_key(static_cast<float>(-cosine), j);
  }
  sort_keys(neighbours, k - 1);
  int64_t* indices = plan.indices + i * k;
  float* kept = plan.kept + i * k;
  indices[0] = i, kept[0] = 0;
  for (int64_t slot = 1; slot < k; ++slot) {
    indices[slot] = index_of(neighbours[slot - 1]);
    kept[slot] = -cost_of(neighbours[slot - 1]);
  }
  weigh_row(kept, k, plan.weights, values);
  for (int64_t slot = 0; slot < k; ++slot)
    plan.values[i * k + slot] = static_cast<float>(values[slot]);
}

}  // namespace

void prior(const PriorPlan& plan, Context& context) {
  const int64_t n = plan.n, k = plan.k;
  const bool embedded = plan.source == Source::embeddings;
  const double per_pair = embedded ? plan.d / 2 + 4 : 4;
  const Team team{useful_threads(n * (n * per_pair + 256.0 * k + (embedded ? 16 * plan.d : 0)),
                                 context.threads)};
  const Selection selection(context, n, n - 1, k - 1);
  double* scales = reserve<double>(context, n);
  const Buffers<double> values(context, team.size, round_up(k, kLanes));
  // Where there is a whole matrix of similarities, each row is selected just before it is written.
  const bool by_rows = k > 1 && (!embedded || ShortGram::suits(n, plan.d, team.size));
  const int64_t stride = padded_stride(smaller(n, kGivenColumns));
  const Buffers<float> tiles(context, team.size, by_rows ? kGivenRows * stride : 0);
  const Matrix similarity =
      by_rows && embedded ? short_cosines(plan, scales, team, context) : plan.similarity;
  if (k > 1 && !by_rows) select_cosines(plan, selection, scales, team, context);
  if (context.sizing()) return;

  const int64_t height = by_rows && !embedded ? kGivenRows : 8;
  team.run_ranges(n, height, [&](int64_t begin, int64_t end, int worker) {
    if (by_rows) offer_rows(selection, similarity, n, begin, end, {tiles[worker], stride});
    for (int64_t i = begin; i < end; ++i) {
      write_row(plan, i, k > 1 ? selection.best(i) : nullptr, scales, values[worker]);
    }
  });
}

}  // namespace fastmlr::FASTMLR_ISA
