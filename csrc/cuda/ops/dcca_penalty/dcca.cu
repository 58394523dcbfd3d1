// The DCCA penalty and its gradients in three launches: pack, Gram matrices, gradients.
//
// T is P or E, transposed if that makes it taller, and R = TᵀT - I. The Gram term is ‖R‖², and its
// gradient for T is 4 T R.
#include <utility>

#include "cuda/common/launch.cuh"
#include "cuda/common/product.cuh"
#include "cuda/ops/dcca_penalty/job.h"

namespace fastmlr::gpu {
namespace {

constexpr int64_t kLongestSlice = 8192;  // rows of T summed in float32

struct DccaPlan {
  Dcca job;                     // with its sides viewed as T
  int64_t depth, size, stride;  // T is [depth, size]
  bool transposed;
  bool precise_gram, precise_gradient;
  int64_t pack_tiles;          // of one T
  int64_t gram_tiles, slices;  // of one R's upper triangle; blocks that share one tile's sum
  int64_t gradient_sides;      // how many of P and E need a gradient

  float* tall;        // [batch, 2, depth, stride] T
  float* residuals;   // [batch, 2, size, stride] R
  float4* partials;   // [batch, 2, gram_tiles, slices, a tile], if slices > 1
  unsigned* tickets;  // [batch, 2, gram_tiles] the slices that have finished
  double* terms;      // [batch, pack_tiles + 2 gram_tiles] parts of the value

  FASTMLR_ANYWHERE int64_t term_count() const { return pack_tiles + 2 * gram_tiles; }
  FASTMLR_DEVICE float* t_data(int64_t problem, int64_t side) const {
    return tall + (2 * problem + side) * depth * stride;
  }
  FASTMLR_DEVICE float* r_data(int64_t problem, int64_t side) const {
    return residuals + (2 * problem + side) * size * stride;
  }
  FASTMLR_DEVICE Panel t(int64_t problem, int64_t side) const {
    return {t_data(problem, side), depth, size, stride};
  }
  FASTMLR_DEVICE Panel r(int64_t problem, int64_t side) const {
    return {r_data(problem, side), size, size, stride};
  }
};

struct PackShared {
  Tile<kSmall> sides[2];
  BlockSum block_sum;
};

template <int kSize>
struct ProductShared {
  Pipeline<kSize> pipeline;
  BlockSum block_sum;
};

// Copies a tile of P and of E into T, takes its part of ‖P - E‖², and clears the tickets.
__global__ void __launch_bounds__(kThreads) dcca_pack(const __grid_constant__ DccaPlan plan) {
  auto& shared = shared_memory<PackShared>();
  Coordinates block{blockIdx.x};
  const int64_t tile = block.take(plan.pack_tiles), problem = block.rest;
  Coordinates place{static_cast<unsigned>(tile)};
  const int64_t j = kSmall * place.take(ceil_div(plan.size, kSmall));
  const int64_t i = kSmall * int64_t{place.rest};

#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    shared.sides[side].load(plan.job.sides[side], problem, plan.depth, plan.size, i, j);
  }
  finish_loads();

  float gap = 0;
  const int column = lane_number();
#pragma unroll
  for (int top = 0; top < kSmall; top += kWarps) {
    const int row = top + warp_number();
    const float p = shared.sides[0].at[row][column], e = shared.sides[1].at[row][column];
    gap += (p - e) * (p - e);
    if (i + row < plan.depth && j + column < plan.stride) {
      plan.t_data(problem, 0)[(i + row) * plan.stride + j + column] = p;
      plan.t_data(problem, 1)[(i + row) * plan.stride + j + column] = e;
    }
  }
  const double sum = shared.block_sum(gap);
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

  const Panel t = plan.t(problem, side);
  const Range steps(ceil_div(plan.depth, kDepth), slice, plan.slices);
  auto gram =
      product<Over::rows>(shared.pipeline, t, i, t, j, steps.begin, steps.end, plan.precise_gram);
  const int64_t tile_in_batch = (2 * problem + side) * plan.gram_tiles + tile;
  if (plan.slices > 1 && !join_slices(plan, tile_in_batch, slice, gram)) return;

  const int rows = count_before(plan.size, i, kSize), columns = count_before(plan.size, j, kSize);
  float square = 0;
  gram.each([&](int r, int c) {
    if (i == j && gram.row(r) == gram.column(c)) gram.at[r][c] -= 1;
    if (gram.row(r) < rows && gram.column(c) < columns) square += gram.at[r][c] * gram.at[r][c];
  });
  if (plan.job.gradients[side]) {
    float* const residual = plan.r_data(problem, side);
    gram.write(residual, plan.r(problem, side), i, j);
    gram.each([&](int r, int c) {
      if (i != j && gram.column(c) < columns) {
        residual[(j + gram.column(c)) * plan.stride + i + gram.row(r)] = gram.at[r][c];
      }
    });
  }
  const double sum = shared.block_sum(square) * plan.job.alpha * (i == j ? 1 : 2);
  if (thread_number() == 0) {
    plan.terms[problem * plan.term_count() + plan.pack_tiles + side * plan.gram_tiles + tile] = sum;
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
  const Panel t = plan.t(problem, side);
  const P turned = product<Over::columns>(shared.pipeline, t, i, plan.r(problem, side), j, 0,
                                          ceil_div(plan.size, kDepth), plan.precise_gradient);
  const P own = P::read(t, i, j), other = P::read(plan.t(problem, 1 - side), i, j);

  const float scale = static_cast<float>(4 * job.alpha);
  const int rows = count_before(plan.depth, i, kSize), columns = count_before(plan.size, j, kSize);
  const int64_t row_stride = plan.transposed ? 1 : job.m;
  const int64_t column_stride = plan.transposed ? job.m : 1;
  float* const gradient = job.gradients[side] + problem * job.n * job.m;
  P::each([&](int r, int c) {
    if (P::row(r) < rows && P::column(c) < columns) {
      gradient[(i + P::row(r)) * row_stride + (j + P::column(c)) * column_stride] =
          2 * (own.at[r][c] - other.at[r][c]) + scale * turned.at[r][c];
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
  plan.stride = aligned_stride(plan.size);
  plan.transposed = job.n < job.m;
  for (Matrix& side : plan.job.sides) {
    if (plan.transposed) std::swap(side.row_stride, side.column_stride);
  }
  plan.precise_gradient = !context.allow_tf32;
  // Both half types fit TF32 exactly.
  plan.precise_gram = !context.allow_tf32 && (job.sides[0].dtype == Dtype::float32 ||
                                              job.sides[1].dtype == Dtype::float32);
  plan.pack_tiles = ceil_div(plan.depth, kSmall) * ceil_div(plan.size, kSmall);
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
  plan.tall = reserve<float>(context, grams * plan.depth * plan.stride);
  plan.residuals =
      reserve<float>(context, plan.gradient_sides ? grams * plan.size * plan.stride : 0);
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
