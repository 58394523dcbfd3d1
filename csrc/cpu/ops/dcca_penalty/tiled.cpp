// The DCCA penalty and its gradients, through one triangle of the smaller Gram matrix.
//
// For X = P and X = E, let T be X or Xᵀ, whichever is taller, and R = TᵀT - I. The penalty's Gram
// term is ‖R‖², and its gradient is 4 X R for a tall X and 4 R X for a wide one.
//
// P's tasks are numbered before E's, so that a thread stays with one side and finds it in its
// cache.
#include "cpu/common/block_pairs.h"
#include "cpu/common/rows.h"
#include "cpu/common/tile.h"
#include "cpu/ops/dcca_penalty/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kChunk = 128;  // rows of T packed at a time

// The side of the largest square that takes a third of the cache at most, in whole panels.
int64_t block_length(int64_t cache_bytes) {
  int64_t length = 128;
  while (length < 384 && 3 * (length + 64) * (length + 64) * 4 <= cache_bytes) length += 64;
  return length;
}

// The shortest length, in multiples of `unit`, that cuts `size` into no more parts than `most`
// does.
int64_t even_length(int64_t size, int64_t most, int64_t unit) {
  return smaller(size, round_up(ceil_div(size, ceil_div(size, most)), unit));
}

// Sizes, and how the work on one problem is cut into tasks.
struct Cuts {
  Cuts(int64_t n, int64_t m, int64_t block, int threads)
      : n(n),
        m(m),
        tall(n >= m),
        size(smaller(n, m)),
        depth(larger(n, m)),
        stride(padded_stride(size)),
        blocks(size, ceil_div(size, block)),
        pairs(blocks.count() * (blocks.count() + 1) / 2) {
    // Slices of T keep float sums short, and on a small R give each thread a task or, where they
    // are long, a few. All their parts together are no larger than T.
    const int64_t for_threads = smaller(larger(depth / (8 * kChunk), ceil_div(threads, 2 * pairs)),
                                        ceil_div(4 * threads, 2 * pairs));
    slices = smaller(larger(threads > 1 ? for_threads : 1, depth / (64 * kChunk)),
                     ceil_div(depth, larger(kChunk, size)));
    // Where R is one block it stays in the cache, and X passes it in strips. Otherwise both are
    // fetched for each tile, and a square tile needs the least of that.
    const int64_t strip = larger(48, 12288 / round_up(size, 16));
    const bool one_block = blocks.count() == 1;
    tile_rows = even_length(n, tall && one_block ? smaller(strip, 192) : block, 6);
    tile_columns =
        even_length(m, !tall && one_block ? round_up(smaller(strip, 512), 64) : block, 16);
    across = ceil_div(m, tile_columns);
    tiles = ceil_div(n, tile_rows) * across;
  }

  int64_t n, m;
  bool tall;
  int64_t size, depth, stride;  // T is [depth, size], and R's rows have this stride
  Blocks blocks;                // of R's rows and columns
  int64_t pairs, slices;
  int64_t tile_rows, tile_columns, across, tiles;  // of a gradient

  // Pairs are numbered down each column of the upper triangle in turn.
  BlockPair blocks_of(int64_t pair) const {
    int64_t column = 0;
    while (pair > column) pair -= ++column;
    return {blocks[pair], blocks[column]};
  }

  BlockPair tile(int64_t number) const {
    const int64_t down = number / across, right = number % across;
    const int64_t i = down * tile_rows, j = right * tile_columns;
    return {{down, i, smaller(tile_rows, n - i)}, {right, j, smaller(tile_columns, m - j)}};
  }
};

// P or E of one problem.
struct Side {
  const float *own, *other;  // [n, m]
  float* gradient;           // [n, m]
  Gradient gradient_mode;
  float* grams;  // [slices, size, stride]: each slice's part of TᵀT, and in the end R in the first

  Tile gram(const Cuts& cuts, int64_t slice = 0) const {
    return {grams + slice * cuts.size * cuts.stride, cuts.stride};
  }
};

void gram_slice(const Cuts& cuts, const Side& side, BlockPair pair, int64_t slice, Tile scratch) {
  const Matrix x = row_major(side.own, cuts.m), t = cuts.tall ? x : transposed(x);
  const Block rows = pair.rows, columns = pair.columns;
  const int64_t begin = cuts.depth * slice / cuts.slices;
  const int64_t end = cuts.depth * (slice + 1) / cuts.slices;
  const int64_t chunk = even_length(end - begin, kChunk, 16);
  const Tile right = scratch, left = scratch.from(chunk, 0);
  const Tile gram = side.gram(cuts, slice).from(rows.start, columns.start);
  for (int64_t p = begin; p < end; p += chunk) {
    const int64_t depth = smaller(chunk, end - p);
    const int64_t next_depth = smaller(chunk, cuts.depth - p - depth);
    const Into into = p == begin ? Into::overwrite : Into::add;
    Prefetcher prefetcher(rows.length * columns.length * depth / (pair.diagonal() ? 2 : 1));
    const auto take = [&](Block block, Tile packed) {
      pack(shifted(t, 0, p, block.start), depth, block.length, packed);
      if (next_depth)
        prefetcher.add(shifted(t, 0, p + depth, block.start), next_depth, block.length);
    };
    take(columns, right);
    if (pair.diagonal()) {
      multiply_upper(transposed(right), right, rows.length, depth, gram, into, &prefetcher);
    } else {
      take(rows, left);
      multiply(transposed(left), right, rows.length, columns.length, depth, gram, into,
               &prefetcher);
    }
  }
}

// Adds up one block of the slices, subtracts I and fills in the mirror image. Returns its part of
// ‖R‖².
double finish_block(const Cuts& cuts, const Side& side, BlockPair pair) {
  const Block rows = pair.rows, columns = pair.columns;
  const auto block_of = [&](int64_t slice) {
    return side.gram(cuts, slice).from(rows.start, columns.start);
  };
  const Tile r = block_of(0);
  for (int64_t slice = 1; slice < cuts.slices; ++slice) {
    if (pair.diagonal()) {
      add_upper(block_of(slice), rows.length, r);
    } else {
      add_tile(block_of(slice), rows.length, columns.length, r);
    }
  }
  if (pair.diagonal()) {
    for (int64_t i = 0; i < rows.length; ++i) r.row(i)[i] -= 1;
    mirror_upper(r, rows.length);
  } else if (side.gradient_mode == Gradient::wanted) {
    pack(transposed(r), columns.length, rows.length,
         side.gram(cuts).from(columns.start, rows.start));
  }
  double square = 0;
  for (int64_t i = 0; i < rows.length; ++i)
    square += precise_dot(r.row(i), r.row(i), columns.length);
  return pair.diagonal() ? square : 2 * square;
}

// One tile of the side's gradient. `product` and `scratch` have room for a tile and for a chunk.
void gradient_tile(const Cuts& cuts, const Side& side, double alpha, int64_t number, Tile product,
                   Tile scratch) {
  const int64_t m = cuts.m;
  const auto [rows, columns] = cuts.tile(number);
  const Matrix x = row_major(side.own, m), r = side.gram(cuts);
  const Matrix left = shifted(cuts.tall ? x : r, 0, rows.start, 0);
  const Matrix right = shifted(cuts.tall ? r : x, 0, 0, columns.start);
  const int64_t corner = rows.start * m + columns.start;
  const int64_t chunk = even_length(cuts.size, cuts.blocks.count() == 1 ? cuts.size : kChunk, 8);
  for (int64_t p = 0; p < cuts.size; p += chunk) {
    const int64_t depth = smaller(chunk, cuts.size - p);
    const int64_t next_depth = smaller(chunk, cuts.size - p - depth);
    Prefetcher prefetcher(rows.length * columns.length * depth);
    if (next_depth) {
      prefetcher.add(shifted(left, 0, 0, p + depth), rows.length, next_depth);
      prefetcher.add(shifted(right, 0, p + depth, 0), next_depth, columns.length);
    } else {
      prefetcher.add(row_major(side.other + corner, m), rows.length, columns.length);
      prefetcher.add(row_major(side.gradient + corner, m), rows.length, columns.length);
      if (cuts.blocks.count() == 1 && number + 1 < cuts.tiles) {
        const BlockPair next = cuts.tile(number + 1);
        prefetcher.add(shifted(x, 0, next.rows.start, next.columns.start), next.rows.length,
                       next.columns.length);
      }
    }
    Matrix packed = shifted(right, 0, p, 0);
    if (!cuts.tall) {  // X's rows end in no whole vector, and may be far apart
      pack(packed, depth, columns.length, scratch);
      packed = scratch;
    }
    multiply(shifted(left, 0, 0, p), packed, rows.length, columns.length, depth, product,
             p == 0 ? Into::overwrite : Into::add, &prefetcher);
  }
  const float scale = static_cast<float>(4 * alpha);
  for (int64_t row = 0; row < rows.length; ++row) {
    const int64_t at = corner + row * m;
    const float *own = side.own + at, *other = side.other + at, *term = product.row(row);
    float* __restrict out = side.gradient + at;
    for (int64_t c = 0; c < columns.length; ++c) out[c] = 2 * (own[c] - other[c]) + scale * term[c];
  }
}

// One tile's part of ‖P - E‖².
double gap_in_tile(const Cuts& cuts, const Side& side, int64_t number) {
  const auto [rows, columns] = cuts.tile(number);
  const int64_t m = cuts.m, corner = rows.start * m + columns.start;
  if (columns.length == m) {
    return squared_distance(side.own + corner, side.other + corner, rows.length * m);
  }
  double gap = 0;
  for (int64_t at = corner; at < corner + rows.length * m; at += m) {
    gap += squared_distance(side.own + at, side.other + at, columns.length);
  }
  return gap;
}

}  // namespace

void tiled_dcca(const DccaPlan& plan, Context& context) {
  const int64_t n = plan.n, m = plan.m;
  const Batch batch(plan.batch, 3.0 * n * m * (smaller(n, m) + 8), context.threads);
  const Cuts cuts(n, m, block_length(context.cache_bytes), batch.team_size);
  const int64_t gram_stride = padded_stride(cuts.blocks.longest());
  const int64_t tile_stride = padded_stride(cuts.tile_columns);
  const int64_t gram_size = cuts.slices * cuts.size * cuts.stride;
  const int64_t for_gram = 2 * smaller(kChunk, cuts.depth) * gram_stride;
  const int64_t for_tile = (cuts.tile_rows + larger(kChunk, cuts.blocks.longest())) * tile_stride;
  const Buffers<float> grams(context, batch.slots, 2 * gram_size),
      scratch(context, batch.workers(), larger(for_gram, for_tile));
  const Buffers<double> terms(context, batch.slots, 2 * cuts.pairs + cuts.tiles);
  if (context.sizing()) return;

  batch.run([&](int64_t problem, int slot, Team team) {
    const auto side = [&](int64_t which) {
      const int64_t offset = problem * n * m;
      const bool wanted = plan.gradient_modes[which] == Gradient::wanted;
      return Side{.own = plan.sides[which] + offset,
                  .other = plan.sides[1 - which] + offset,
                  .gradient = wanted ? plan.gradients[which] + offset : nullptr,
                  .gradient_mode = plan.gradient_modes[which],
                  .grams = grams[slot] + which * gram_size};
    };
    const auto finish = [&](int64_t task, int) {
      terms[slot][task] = plan.alpha * finish_block(cuts, side(task / cuts.pairs),
                                                    cuts.blocks_of(task % cuts.pairs));
    };
    team.run(2 * cuts.pairs * cuts.slices, [&](int64_t task, int worker) {
      const int64_t block = task / cuts.slices;
      gram_slice(cuts, side(block / cuts.pairs), cuts.blocks_of(block % cuts.pairs),
                 task % cuts.slices, {scratch[worker], gram_stride});
      if (cuts.slices == 1) finish(block, worker);
    });
    if (cuts.slices > 1) team.run(2 * cuts.pairs, finish);

    team.run(2 * cuts.tiles, [&](int64_t task, int worker) {
      const int64_t which = task / cuts.tiles, tile = task % cuts.tiles;
      const Side own = side(which);
      if (own.gradient_mode == Gradient::wanted) {
        const Tile product{scratch[worker], tile_stride};
        gradient_tile(cuts, own, plan.alpha, tile, product, product.from(cuts.tile_rows, 0));
      }
      if (tile % 2 == which) terms[slot][2 * cuts.pairs + tile] = gap_in_tile(cuts, own, tile);
    });

    plan.value[problem] =
        static_cast<float>(plan.penalty_past_the_rank() +
                           sum_in_double(2 * cuts.pairs + cuts.tiles,
                                         [&](int64_t term) { return terms[slot][term]; }));
  });
}

}  // namespace fastmlr::FASTMLR_ISA
