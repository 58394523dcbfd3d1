// The DCCA penalty and its gradients, through one triangle of the smaller Gram matrix.
//
// For X = P and X = E, let T be X or Xᵀ, whichever is taller, and R = TᵀT - I. The penalty's Gram
// term is ‖R‖², and its gradient is 4 X R for a tall X and 4 R X for a wide one.
#include "cpu/common/rows.h"
#include "cpu/common/schedule.h"
#include "cpu/common/tile.h"
#include "cpu/ops/dcca_penalty/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kBlock = 256;  // of R's rows and columns
constexpr int64_t kChunk = 128;  // rows of T packed at a time
constexpr int64_t kStrip = 96;   // rows of a gradient made at a time

// Sizes, and how the work on one problem is cut into tasks.
struct Cuts {
  Cuts(int64_t n, int64_t m, int threads)
      : tall(n >= m),
        size(smaller(n, m)),
        depth(larger(n, m)),
        stride(padded_stride(size)),
        blocks(size, kBlock, 1),
        pairs(blocks.count() * (blocks.count() + 1) / 2),
        // Slices of T keep all threads busy on a small R, and keep float sums short.
        slices(smaller(larger(ceil_div(threads, 2 * pairs), depth / (64 * kChunk)),
                       ceil_div(depth, larger(kChunk, size)))) {}

  bool tall;
  int64_t size, depth, stride;  // T is [depth, size]
  Blocks blocks;
  int64_t pairs, slices;

  // R for side 0 (P) or 1 (E); until the slices are added up, slice 0's part of TᵀT.
  Tile gram(float* grams, int64_t side, int64_t slice = 0) const {
    return {grams + (side * slices + slice) * size * stride, stride};
  }

  // Pairs are numbered down each column of the upper triangle in turn.
  std::pair<int64_t, int64_t> blocks_of(int64_t pair) const {
    int64_t column = 0;
    while (pair > column) pair -= ++column;
    return {pair, column};
  }
};

void gram_slice(const Cuts& cuts, Matrix t, int64_t pair, int64_t slice, Tile gram, Tile scratch) {
  const auto [row_block, column_block] = cuts.blocks_of(pair);
  const int64_t i = cuts.blocks.start(row_block), rows = cuts.blocks.length(row_block);
  const int64_t j = cuts.blocks.start(column_block), columns = cuts.blocks.length(column_block);
  const int64_t begin = cuts.depth * slice / cuts.slices;
  const int64_t end = cuts.depth * (slice + 1) / cuts.slices;
  const Tile right = scratch, left = scratch.from(smaller(kChunk, cuts.depth), 0);
  for (int64_t p = begin; p < end; p += kChunk) {
    const int64_t depth = smaller(kChunk, end - p);
    const Into into = p == begin ? Into::overwrite : Into::add;
    pack(shifted(t, 0, p, j), depth, columns, right);
    if (i == j) {
      multiply_upper(transposed(right), right, rows, depth, gram.from(i, i), into);
    } else {
      pack(shifted(t, 0, p, i), depth, rows, left);
      multiply(transposed(left), right, rows, columns, depth, gram.from(i, j), into);
    }
  }
}

// Adds up one block of the slices, subtracts I and fills in the mirror image. Returns its part of
// ‖R‖².
double finish_block(const Cuts& cuts, float* grams, int64_t side, int64_t pair, bool mirror) {
  const auto [row_block, column_block] = cuts.blocks_of(pair);
  const int64_t top = cuts.blocks.start(row_block), bottom = cuts.blocks.start(row_block + 1);
  const int64_t left = cuts.blocks.start(column_block), end = cuts.blocks.start(column_block + 1);
  const Tile r = cuts.gram(grams, side);
  double square = 0;
  for (int64_t i = top; i < bottom; ++i) {
    float* __restrict row = r.row(i);
    for (int64_t slice = 1; slice < cuts.slices; ++slice) {
      const float* part = cuts.gram(grams, side, slice).row(i);
      for (int64_t j = larger(i, left); j < end; ++j) row[j] += part[j];
    }
    if (top == left) {
      row[i] -= 1;
      square += double{row[i]} * row[i];
    }
    const int64_t above = larger(i + 1, left);
    square += 2.0 * dot(row + above, row + above, end - above);
  }
  if (mirror && top == left) mirror_upper(r.from(top, top), bottom - top);
  if (mirror && top != left) {
    copy(transposed(r.from(top, left)), end - left, bottom - top, r.from(left, top));
  }
  return square;
}

// product = (X R or R X)[i : i + rows, j : j + columns]
void gradient_product(const Cuts& cuts, Matrix x, Tile r, int64_t i, int64_t j, int64_t rows,
                      int64_t columns, Tile product, Tile scratch) {
  if (cuts.tall) {
    return multiply(shifted(x, 0, i, 0), r.from(0, j), rows, columns, cuts.size, product,
                    Into::overwrite);
  }
  for (int64_t p = 0; p < cuts.size; p += 2 * kChunk) {
    const int64_t depth = smaller(2 * kChunk, cuts.size - p);
    pack(shifted(x, 0, p, j), depth, columns, scratch);
    multiply(r.from(i, p), scratch, rows, columns, depth, product,
             p == 0 ? Into::overwrite : Into::add);
  }
}

}  // namespace

void dcca(const DccaPlan& plan, Context& context) {
  const int64_t n = plan.n, m = plan.m;
  const Batch batch(plan.batch, 3.0 * n * m * (smaller(n, m) + 8), context.threads);
  const Cuts cuts(n, m, batch.team_size);
  // A wide X is packed for each tile of its gradient, so those tiles are high and narrow.
  const int64_t tile_rows = smaller(n, cuts.tall ? kStrip : kBlock);
  const int64_t tile_columns = smaller(m, cuts.tall ? kBlock : 64);
  const int64_t across = ceil_div(m, tile_columns), tiles = ceil_div(n, tile_rows) * across;
  const int64_t scratch_stride = padded_stride(larger(cuts.blocks.longest(), tile_columns));
  const Buffers<float> grams(context, batch.slots, 2 * cuts.slices * cuts.size * cuts.stride),
      scratch(context, batch.workers(), 2 * smaller(kChunk, cuts.depth) * scratch_stride),
      products(context, batch.workers(), tile_rows * padded_stride(tile_columns));
  const Buffers<double> terms(context, batch.slots, 2 * cuts.pairs + tiles);
  if (context.sizing()) return;

  batch.run([&](int64_t problem, int slot, Team team) {
    const int64_t offset = problem * n * m;
    const auto x = [&](int64_t side) { return row_major(plan.sides[side] + offset, m); };

    team.run(2 * cuts.slices * cuts.pairs, [&](int64_t task, int worker) {
      const int64_t side = task % 2, slice = task / 2 % cuts.slices, pair = task / 2 / cuts.slices;
      gram_slice(cuts, cuts.tall ? x(side) : transposed(x(side)), pair, slice,
                 cuts.gram(grams[slot], side, slice), {scratch[worker], scratch_stride});
    });
    team.run(2 * cuts.pairs, [&](int64_t task, int) {
      const int64_t side = task % 2;
      terms[slot][task] = plan.alpha * finish_block(cuts, grams[slot], side, task / 2,
                                                    plan.gradient_modes[side] == Gradient::wanted);
    });

    team.run(tiles, [&](int64_t tile, int worker) {
      const int64_t i = tile / across * tile_rows, rows = smaller(tile_rows, n - i);
      const int64_t j = tile % across * tile_columns, columns = smaller(tile_columns, m - j);
      const int64_t corner = offset + i * m + j;
      const Tile product{products[worker], padded_stride(tile_columns)};
      const float scale = static_cast<float>(4 * plan.alpha);
      for (int64_t side = 0; side < 2; ++side) {
        if (plan.gradient_modes[side] == Gradient::skipped) continue;
        gradient_product(cuts, x(side), cuts.gram(grams[slot], side), i, j, rows, columns, product,
                         {scratch[worker], product.stride});
        for (int64_t row = 0; row < rows; ++row) {
          const int64_t at = corner + row * m;
          const float *own = plan.sides[side] + at, *other = plan.sides[1 - side] + at;
          float* __restrict out = plan.gradients[side] + at;
          for (int64_t c = 0; c < columns; ++c) {
            out[c] = 2 * (own[c] - other[c]) + scale * product.row(row)[c];
          }
        }
      }
      double gap = 0;
      for (int64_t at = corner; at < corner + rows * m; at += m) {
        gap += squared_distance(plan.sides[0] + at, plan.sides[1] + at, columns);
      }
      terms[slot][2 * cuts.pairs + tile] = gap;
    });

    // For n < m, PᵀP and EᵀE each have m - n more eigenvalues of 0 than the small Gram matrices.
    plan.value[problem] = static_cast<float>(
        2 * plan.alpha * (m - cuts.size) +
        sum_in_double(2 * cuts.pairs + tiles, [&](int64_t term) { return terms[slot][term]; }));
  });
}

}  // namespace fastmlr::FASTMLR_ISA
