// The top-k label prior, with no n × n matrix. Cosines are symmetric, so each tile of them is
// computed once and offered both to its rows and to its columns. A cost is a negated similarity.
#include "prior.h"

#include "kernels.h"
#include "select.h"
#include "tile.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kBlock = 192;
constexpr int64_t kGivenRows = 16, kGivenColumns = 1024;  // a tile of a given similarity
// A kept cosine this small is recomputed in double: its sign decides whether the edge exists.
constexpr float kSmallCosine = 1e-3f;

// Offers similarities[0 : count] to `row` as labels first to first + count - 1, except itself.
FASTMLR_INLINE void offer_to_row(const Selection selection, int64_t row, const float* similarities,
                                 int64_t first, int64_t count) {
  const Vec floor = splat(-selection.bounds()[row]);
  for_each_survivor(
      count, [&](int64_t c) { return load(similarities + c) < floor; },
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

void select_given(const Prior& job, const Selection& selection, Team team, Context& context) {
  const int64_t width = smaller(job.n, kGivenColumns), stride = padded_stride(width);
  const Buffers<float> tiles(context, team.size, kGivenRows * stride);
  if (!context.workspace) return;
  team.run_ranges(job.n, kGivenRows, [&](int64_t begin, int64_t end, int worker) {
    const Tile tile{tiles[worker], stride};
    selection.reset(begin, end);
    for (int64_t j = 0; j < job.n; j += width) {
      const int64_t columns = smaller(width, job.n - j);
      pack(shifted(job.similarity, 0, begin, j), end - begin, columns, tile);
      for (int64_t i = begin; i < end; ++i) {
        offer_to_row(selection, i, tile.row(i - begin), j, columns);
      }
    }
  });
}

void select_cosines(const Prior& job, const Selection& selection, double* scales, Team team,
                    Context& context) {
  const int64_t d = job.d;
  const Blocks blocks(job.n, kBlock, team.size);
  const int64_t block_stride = padded_stride(blocks.longest());
  const Tile unit{reserve<float>(context, job.n * padded_stride(d)), padded_stride(d)};
  const Buffers<float> transposed_blocks(context, blocks.count(), d * block_stride),
      tiles(context, team.size, blocks.longest() * block_stride);
  if (!context.workspace) return;

  team.run(blocks.count(), [&](int64_t block, int) {
    const int64_t begin = blocks.start(block), end = blocks.start(block + 1);
    selection.reset(begin, end);
    for (int64_t i = begin; i < end; ++i) {
      const float* row = job.embeddings + i * d;
      const double scale = scales[i] = inverse_norm(row, d);
      float* __restrict target = unit.row(i);
      for (int64_t c = 0; c < d; ++c) target[c] = static_cast<float>(row[c] * scale);
    }
    pack(transposed(unit.from(begin, 0)), d, end - begin, {transposed_blocks[block], block_stride});
  });

  blocks.for_each_pair(team, [&](int64_t row_block, int64_t column_block, int worker) {
    const int64_t i = blocks.start(row_block), rows = blocks.length(row_block);
    const int64_t j = blocks.start(column_block), columns = blocks.length(column_block);
    const Tile tile{tiles[worker], block_stride},
        right{transposed_blocks[column_block], block_stride};
    if (i == j) {
      multiply_upper(unit.from(i, 0), right, rows, d, tile, Into::overwrite);
      mirror_upper(tile, rows);
    } else {
      multiply(unit.from(i, 0), right, rows, columns, d, tile, Into::overwrite);
    }
    for (int64_t r = 0; r < rows; ++r) {
      offer_to_row(selection, i + r, tile.row(r), j, columns);
      if (i != j) offer_to_columns(selection, i + r, tile.row(r), j, columns);
    }
  });
}

void write_row(const Prior& job, int64_t i, Key* neighbours, const double* scales, double* values) {
  const int64_t d = job.d, k = job.k;
  for (int64_t slot = 0; job.embeddings && slot < k - 1; ++slot) {
    if (!(std::abs(cost_of(neighbours[slot])) < kSmallCosine)) continue;
    const int64_t j = index_of(neighbours[slot]);
    const double cosine =
        precise_dot(job.embeddings + i * d, job.embeddings + j * d, d) * (scales[i] * scales[j]);
    neighbours[slot] = make_key(static_cast<float>(-cosine), j);
  }
  sort_keys(neighbours, k - 1);
  int64_t* indices = job.indices + i * k;
  float* kept = job.kept + i * k;
  indices[0] = i, kept[0] = 0;
  for (int64_t slot = 1; slot < k; ++slot) {
    indices[slot] = index_of(neighbours[slot - 1]);
    kept[slot] = -cost_of(neighbours[slot - 1]);
  }
  weigh_row(kept, k, job.s, job.tau, values);
  for (int64_t slot = 0; slot < k; ++slot)
    job.values[i * k + slot] = static_cast<float>(values[slot]);
}

}  // namespace

void prior(const Prior& job, Context& context) {
  const int64_t n = job.n, k = job.k;
  const double per_pair = job.embeddings ? job.d / 2 + 4 : 4;
  const Team team{useful_threads(n * (n * per_pair + 256.0 * k), context.threads)};
  const Selection selection(context, n, n - 1, k - 1);
  double* scales = reserve<double>(context, n);
  const Buffers<double> values(context, team.size, k);
  if (k > 1 && job.embeddings) select_cosines(job, selection, scales, team, context);
  if (k > 1 && !job.embeddings) select_given(job, selection, team, context);
  if (!context.workspace) return;

  team.run_ranges(n, 8, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t i = begin; i < end; ++i) {
      write_row(job, i, k > 1 ? selection.best(i) : nullptr, scales, values[worker]);
    }
  });
}

}  // namespace fastmlr::FASTMLR_ISA
