// The DCCA penalty and its gradients in three launches: pack, Gram matrices, gradients.
//
// T is P or E, transposed if that makes it taller, and R = TᵀT - I. The Gram term is ‖R‖², and its
// gradient for T is 4 T R.
#include <utility>

#include "cuda/common/launch.cuh"
#include "cuda/ops/dcca_penalty/job.h"
#include "cuda/ops/dcca_penalty/packed.cuh"

namespace fastmlr::gpu {
namespace {

constexpr int64_t kLongestSlice = 8192;  // rows of T summed in float32

struct DccaPlan {
  Dcca job;               // with its sides viewed as T
  int64_t depth, size;    // T is [depth, size]
  int64_t words, across;  // of a row of T or R: its words in one plane, and its small tiles
  bool transposed;
  bool precise;                // whether T and R have a low plane
  int64_t pack_tiles;          // of one T
  int64_t gram_tiles, slices;  // of one R's upper triangle; blocks that share one tile's sum
  int64_t gradient_sides;      // how many of P and E need a gradient

  float *tall, *tall_factors;           // [batch, 2] of T, as `Packed` has them
  float *residuals, *residual_factors;  // the same of R
  float4* partials;                     // [batch, 2, gram_tiles, slices, a tile], if slices > 1
  unsigned* tickets;                    // [batch, 2, gram_tiles] the slices that have finished
  double* terms;                        // [batch, pack_tiles + 2 gram_tiles] parts of the value

  FASTMLR_ANYWHERE int64_t term_count() const { return pack_tiles + 2 * gram_tiles; }
  FASTMLR_ANYWHERE int64_t row_words() const { return precise ? 2 * words : words; }
  FASTMLR_DEVICE Packed t(int64_t problem, int64_t side) const {
    const int64_t at = 2 * problem + side;
    return {tall + at * depth * row_words(),
            tall_factors + at * pack_tiles,
            depth,
            words,
            across,
            precise};
  }
  FASTMLR_DEVICE Packed r(int64_t problem, int64_t side) const {
    const int64_t at = 2 * problem + side;
    return {residuals + at * size * row_words(),
            residual_factors + at * across * across,
            size,
            words,
            across,
            precise};
  }
};

struct PackShared {
  Tile<kSmall> sides[2];
  BlockSum block_sum;
  BlockLargest largest[2];
};

template <int kSize>
struct ProductShared {
  union {
    Pipeline<kSize> pipeline;
    Tile<kSize> sides[2];  // after the gradient's product
  };
  BlockSum block_sum;
  BlockLargest largest;
};

// Loads the tiles of both T at (i, j) from P and E themselves.
template <int kSize>
FASTMLR_DEVICE void load_sides(Tile<kSize> (&sides)[2], const DccaPlan& plan, int64_t problem,
                               int64_t i, int64_t j) {
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    sides[side].load(plan.job.sides[side], problem, plan.depth, plan.size, i, j);
  }
  finish_loads();
}

// Splits a tile of both T into planes, takes its part of ‖P - E‖², and clears the tickets.
__global__ void __launch_bounds__(kThreads, 4) dcca_pack(const __grid_constant__ DccaPlan plan) {
  auto& shared = shared_memory<PackShared>();
  Coordinates block{blockIdx.x};
  const int64_t tile = block.take(plan.pack_tiles), problem = block.rest;
  Coordinates place{static_cast<unsigned>(tile)};
  const int64_t j = kSmall * place.take(plan.across), i = kSmall * int64_t{place.rest};
  load_sides(shared.sides, plan, problem, i, j);

  using P = Patch<kSmall>;
  float gap = 0, largest[2] = {};
  P::each([&](int r, int c) {
    const float p = shared.sides[0].at[P::row(r)][P::column(c)];
    const float e = shared.sides[1].at[P::row(r)][P::column(c)];
    gap += (p - e) * (p - e);
    largest[0] = fmaxf(largest[0], fabsf(p));
    largest[1] = fmaxf(largest[1], fabsf(e));
  });
  shared.largest[0].put(largest[0]);
  shared.largest[1].put(largest[1]);
  const double sum = shared.block_sum(gap);  // its barrier also completes `largest`
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Stretch stretch(shared.largest[side].get());
    const Packed t = plan.t(problem, side);
    P::each<2>([&](int r, int c) {
      const float* const pair = &shared.sides[side].at[P::row(r)][P::column(c)];
      t.store(i + P::row(r), j + P::column(c), pair[0] * stretch.up, pair[1] * stretch.up);
    });
    if (thread_number() == 0) t.factors[tile] = stretch.down;
  }
  if (thread_number() == 0) plan.terms[problem * plan.term_count() + tile] = sum;
  // T has at least as many tiles as R's triangle.
  if (tile < plan.gram_tiles && thread_number() < 2) {
    plan.tickets[(2 * problem + thread_number()) * plan.gram_tiles + tile] = 0;
  }
}

// Hands in one slice of a tile's sum. The block that comes last gets the whole sum, added in the
// order of the slices and not of their arrival, and returns true.
template <int kSize>
FASTMLR_DEVICE bool join_slices(const DccaPlan& plan, int64_t tile, int64_t slice,
                                Patch<kSize>& sum) {
  using P = Patch<kSize>;
  constexpr int kSlice = kSize * kSize / 4;  // in vectors of four columns
  float4* const partials = plan.partials + tile * plan.slices * kSlice + thread_number();
  const auto entry = [](int r, int c) { return (r * P::kColumns + c) / 4 * kThreads; };
  P::template each<4>([&](int r, int c) {
    const float* const four = &sum.at[r][c];
    partials[slice * kSlice + entry(r, c)] = float4{four[0], four[1], four[2], four[3]};
  });
  __threadfence();
  __syncthreads();  // the whole slice is visible to other blocks before its ticket is
  const bool last = thread_number() == 0 && atomicAdd(plan.tickets + tile, 1u) == plan.slices - 1;
  __threadfence();
  if (!__syncthreads_or(last)) return false;

  constexpr int kBatch = 64 / P::kColumns;  // slices whose loads are in flight together
#pragma unroll
  for (int r = 0; r < P::kRows; ++r) {
    double totals[P::kColumns] = {};
    const float4* next = partials;
#pragma unroll 1
    for (int left = static_cast<int>(plan.slices); left > 0; left -= kBatch) {
#pragma unroll
      for (int c = 0; c < P::kColumns; c += 4) {
        float batch[4] = {};
#pragma unroll
        for (int k = 0; k < kBatch; ++k) {
          add_four(batch, k < left ? __ldcg(next + k * kSlice + entry(r, c)) : float4{});
        }
#pragma unroll
        for (int k = 0; k < 4; ++k) totals[c + k] += batch[k];
      }
      next += kBatch * kSlice;
    }
#pragma unroll
    for (int c = 0; c < P::kColumns; ++c) sum.at[r][c] = static_cast<float>(totals[c]);
  }
  return true;
}

// One tile of R's upper triangle, its mirror image, and its part of α ‖R‖².
template <int kSize>
__global__ void __launch_bounds__(kThreads, kResident)
    dcca_gram(const __grid_constant__ DccaPlan plan) {
  auto& shared = shared_memory<ProductShared<kSize>>();
  Coordinates block{blockIdx.x};
  const int64_t tile = block.take(plan.gram_tiles), slice = block.take(plan.slices);
  const int64_t side = block.take(2), problem = block.rest;
  int down = static_cast<int>(tile), across = 0;  // tiles are numbered column by column
  while (down > across) down -= ++across;
  const int64_t i = int64_t{down} * kSize, j = int64_t{across} * kSize;

  const Packed t = plan.t(problem, side);
  const Range steps(ceil_div(plan.depth, kDepth), slice, plan.slices);
  auto gram = product<Over::rows>(shared.pipeline, t, i, t, j, steps.begin, steps.end);
  const int64_t tile_in_batch = (2 * problem + side) * plan.gram_tiles + tile;
  if (plan.slices > 1 && !join_slices(plan, tile_in_batch, slice, gram)) return;

  // Outside R, the product is 0.
  const int rows = count_before(plan.size, i, kSize);
  float square = 0, largest = 0;
  gram.each([&](int r, int c) {
    if (i == j && gram.row(r) == gram.column(c) && gram.row(r) < rows) gram.at[r][c] -= 1;
    square += gram.at[r][c] * gram.at[r][c];
    largest = fmaxf(largest, fabsf(gram.at[r][c]));
  });
  shared.largest.put(largest);
  const double sum = shared.block_sum(square) * plan.job.alpha * (i == j ? 1 : 2);
  if (thread_number() == 0) {
    plan.terms[problem * plan.term_count() + plan.pack_tiles + side * plan.gram_tiles + tile] = sum;
  }
  if (!plan.job.gradients[side]) return;

  const Stretch stretch(shared.largest.get());
  const Packed residual = plan.r(problem, side);
  gram.template each<2>([&](int r, int c) {
    residual.store(i + gram.row(r), j + gram.column(c), gram.at[r][c] * stretch.up,
                   gram.at[r][c + 1] * stretch.up, i != j);
  });
  constexpr int kSide = kSize / kSmall;  // each small tile within this one gets its factor
  const int64_t row = i / kSmall + thread_number() / kSide,
                column = j / kSmall + thread_number() % kSide;
  if (thread_number() < kSide * kSide && row < plan.across && column < plan.across) {
    residual.factors[row * plan.across + column] = stretch.down;
    if (i != j) residual.factors[column * plan.across + row] = stretch.down;
  }
}

// The first blocks add up one value each. Each of the others makes one tile of one gradient.
template <int kSize>
__global__ void __launch_bounds__(kThreads, kResident)
    dcca_gradient(const __grid_constant__ DccaPlan plan) {
  auto& shared = shared_memory<ProductShared<kSize>>();
  const Dcca& job = plan.job;
  if (blockIdx.x < job.batch) {
    // For n < m, PᵀP and EᵀE each have m - n more eigenvalues of 0 than the small Gram matrices.
    return write_sum(job.value + blockIdx.x, 2 * job.alpha * static_cast<double>(job.m - plan.size),
                     plan.terms + blockIdx.x * plan.term_count(), plan.term_count(),
                     shared.block_sum);
  }
  Coordinates block{blockIdx.x - static_cast<unsigned>(job.batch)};
  const int64_t j = kSize * block.take(ceil_div(plan.size, kSize));
  const int64_t side = block.take(plan.gradient_sides) + (job.gradients[0] ? 0 : 1);
  const int64_t i = kSize * block.take(ceil_div(plan.depth, kSize)), problem = block.rest;

  using P = Patch<kSize>;
  const P turned = product<Over::columns>(shared.pipeline, plan.t(problem, side), i,
                                          plan.r(problem, side), j, 0, plan.across);
  load_sides(shared.sides, plan, problem, i, j);
  const auto &own = shared.sides[side].at, &other = shared.sides[1 - side].at;

  const float scale = static_cast<float>(4 * job.alpha);
  const int rows = count_before(plan.depth, i, kSize), columns = count_before(plan.size, j, kSize);
  const int64_t row_stride = plan.transposed ? 1 : job.m;
  const int64_t column_stride = plan.transposed ? job.m : 1;
  float* const gradient = job.gradients[side] + problem * job.n * job.m;
  P::each([&](int r, int c) {
    if (P::row(r) < rows && P::column(c) < columns) {
      const float gap = own[P::row(r)][P::column(c)] - other[P::row(r)][P::column(c)];
      gradient[(i + P::row(r)) * row_stride + (j + P::column(c)) * column_stride] =
          2 * gap + scale * turned.at[r][c];
    }
  });
}

int64_t triangle(int64_t side) { return side * (side + 1) / 2; }

template <int kSize>
void launch_gram(const DccaPlan& plan, const Context& context) {
  const int64_t blocks = plan.job.batch * 2 * plan.slices * plan.gram_tiles;
  launch<ProductShared<kSize>>("dcca_gram", dcca_gram<kSize>, blocks, plan, context);
}

int64_t gradient_blocks(const DccaPlan& plan, int tile) {
  return plan.job.batch * plan.gradient_sides * ceil_div(plan.depth, tile) *
         ceil_div(plan.size, tile);
}

template <int kSize>
void launch_gradient(const DccaPlan& plan, const Context& context) {
  const int64_t blocks = plan.job.batch + gradient_blocks(plan, kSize);
  launch<ProductShared<kSize>>("dcca_gradient", dcca_gradient<kSize>, blocks, plan, context);
}

}  // namespace

void dcca(const Dcca& job, Context& context) {
  DccaPlan plan{};
  plan.job = job;
  plan.depth = larger(job.n, job.m);
  plan.size = smaller(job.n, job.m);
  plan.words = aligned_stride(ceil_div(plan.size, 2));
  plan.across = ceil_div(plan.size, kSmall);
  plan.transposed = job.n < job.m;
  for (Matrix& side : plan.job.sides) {
    if (plan.transposed) std::swap(side.row_stride, side.column_stride);
  }
  // One plane holds either half type exactly.
  plan.precise = !context.allow_tf32 &&
                 (job.sides[0].dtype == Dtype::float32 || job.sides[1].dtype == Dtype::float32);
  plan.pack_tiles = ceil_div(plan.depth, kSmall) * plan.across;
  plan.gradient_sides = (job.gradients[0] != nullptr) + (job.gradients[1] != nullptr);

  constexpr int64_t kShortestSlice = 4;  // steps; joining a slice costs about as much
  const int64_t grams = 2 * job.batch, steps = ceil_div(plan.depth, kDepth);
  const int64_t most_slices = ceil_div(steps, kShortestSlice);
  const bool large_gram =
      plan.size > kSmall &&
      grams * triangle(ceil_div(plan.size, kLarge)) * most_slices >= 2 * context.processors;
  const int64_t tile = large_gram ? kLarge : kSmall;
  plan.gram_tiles = triangle(ceil_div(plan.size, tile));
  plan.slices = larger(best_split(grams * plan.gram_tiles, steps, kShortestSlice,
                                  kResident * context.processors, most_slices),
                       ceil_div(plan.depth, larger(kLongestSlice, plan.size)));

  const int64_t tiles = grams * plan.gram_tiles;
  const int64_t residuals = plan.gradient_sides ? grams : 0;
  plan.tall = reserve<float>(context, grams * plan.depth * plan.row_words());
  plan.tall_factors = reserve<float>(context, grams * plan.pack_tiles);
  plan.residuals = reserve<float>(context, residuals * plan.size * plan.row_words());
  plan.residual_factors = reserve<float>(context, residuals * plan.across * plan.across);
  plan.partials =
      reserve<float4>(context, plan.slices > 1 ? tiles * plan.slices * tile * tile / 4 : 0);
  plan.tickets = reserve<unsigned>(context, tiles);
  plan.terms = reserve<double>(context, job.batch * plan.term_count());
  if (!context.workspace) return;

  launch<PackShared>("dcca_pack", dcca_pack, job.batch * plan.pack_tiles, plan, context);
  (large_gram ? launch_gram<kLarge> : launch_gram<kSmall>)(plan, context);
  const bool large = plan.size > kSmall && gradient_blocks(plan, kLarge) >= context.processors;
  (large ? launch_gradient<kLarge> : launch_gradient<kSmall>)(plan, context);
}

}  // namespace fastmlr::gpu
