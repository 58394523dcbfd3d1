// Stress of points with many coordinates, by two products a tile: Z Zᵀ, then pulls times Z.
//
// With the pull p_ij = -(c_ij + c_ji), the gradient is Σ_j p_ij z_j - (Σ_j p_ij) z_i. Both products
// cancel for near pairs, so those are taken by direct differences of the original coordinates.
#pragma once

#include "cuda/ops/smacof_stress/stress_pairs.cuh"

namespace fastmlr::gpu {

// A pair is near if d² is less than this share of ‖z_i‖² + ‖z_j‖².
constexpr float kNearShare = 1.0f / 16;

template <int kSize>
struct WideShared {
  struct Products {
    Tile<kSize> pulls;  // before them, the near pairs' d²
    Pipeline<kSize> pipeline;
  };
  // Δ and W are needed only between the two products. A thread overwrites just the entries of
  // pairs[0] that it alone has read.
  union {
    Products products;
    Tile<kSize> pairs[4];
  };
  float norms[2 * kSize];                     // of the rows, then of the columns
  uint32_t near_bits[kSize / kDepth][kSize];  // for each step and row, the near pairs that pull
  RowSums<kSize> totals;
  BlockSum block_sum;
};

template <int kSize>
struct WideBlock {
  using P = Patch<kSize>;
  const StressPlan& plan;
  const Strip<kSize> strip;
  WideShared<kSize>& shared;

  // visit(row, column) for each entry in a set.
  template <typename Visit>
  static FASTMLR_DEVICE void each_of(uint32_t set, Visit visit) {
    for (; set; set &= set - 1) {
      const int entry = __ffs(set) - 1;
      visit(P::row(entry / P::kColumns), P::column(entry % P::kColumns));
    }
  }

  // d² from the product, and the entries for which that has lost too many digits.
  FASTMLR_DEVICE P squared_distances(int64_t j, uint32_t& near) const {
    const int slot = thread_number();
    if (slot < 2 * kSize) {
      const int64_t point =
          smaller(slot < kSize ? strip.i + slot : j + slot - kSize, plan.job.n - 1);
      copy_async<1>(shared.norms + slot, plan.norms + strip.problem * plan.job.n + point, 1);
    }
    const Panel z = plan.points(plan.centred, strip.problem);
    P patch = product<Over::columns>(shared.products.pipeline, z, strip.i, z, j, 0,
                                     ceil_div(z.columns, kDepth), plan.precise);
    near = 0;
    P::each([&](int r, int c) {
      const float norms = shared.norms[P::row(r)] + shared.norms[kSize + P::column(c)];
      patch.at[r][c] = norms - 2 * patch.at[r][c];
      if (patch.at[r][c] < kNearShare * norms) near |= strip.bit(r, c);
    });
    return patch;
  }

  // The sums are kept in shared memory, since registers cannot be indexed by a set's entries.
  FASTMLR_DEVICE void correct_near(int64_t j, uint32_t near, P& patch) const {
    auto& squares = shared.products.pulls.at;
    each_of(near, [&](int row, int column) { squares[row][column] = 0; });
    if (thread_number() < kSize * (kSize / kDepth)) {
      shared.near_bits[thread_number() / kSize][thread_number() % kSize] = 0;
    }
    const Panel z = plan.points(plan.original, strip.problem);
    shared.products.pipeline.template stream<Over::columns>(
        z, strip.i, z, j, 0, ceil_div(z.columns, kDepth), [&](auto own, auto others) {
          each_of(near, [&](int row, int column) {
            float sum = 0;
#pragma unroll 4
            for (int k = 0; k < kDepth; k += 4) {
              const float4 a = reinterpret_cast<const float4&>(own(row, k));
              const float4 b = reinterpret_cast<const float4&>(others(column, k));
              const float4 gap{a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w};
              sum += (gap.x * gap.x + gap.y * gap.y) + (gap.z * gap.z + gap.w * gap.w);
            }
            squares[row][column] += sum;
          });
        });
    P::each([&](int r, int c) {
      if (near & strip.bit(r, c)) patch.at[r][c] = squares[P::row(r)][P::column(c)];
    });
    __syncthreads();  // before Δ overwrites the sums
  }

  // Adds to this block's part of the partial gradient, a tile at a time, or starts it if `fresh`.
  // add(sum, others, step, column) gets kDepth points from j on, at the tile's coordinates.
  template <typename Add>
  FASTMLR_DEVICE void update_gradient(const float* points, int64_t j, bool fresh, Add add) const {
    constexpr int kSteps = kSize / kDepth;
    const Panel z = plan.points(points, strip.problem), partial = plan.points(strip.partial(), 0);
    const int tiles = static_cast<int>(ceil_div(z.columns, kSize));
    const int parts = static_cast<int>(plan.parts), part = static_cast<int>(strip.part);
    const auto column = [&](int step) { return int64_t{step / kSteps * parts + part} * kSize; };
    P sum;
    shared.products.pipeline.template run<Over::rows>(
        (tiles - part + parts - 1) / parts * kSteps,
        [&](int step, auto others, auto) {
          others.load(z, column(step), j + step % kSteps * kDepth);
        },
        [&](int step, auto others, auto) {
          if (step % kSteps == 0) sum = fresh ? P{} : P::read(partial, strip.i, column(step));
          add(sum, others, step % kSteps, column(step));
          if (step % kSteps == kSteps - 1) sum.write(strip.partial(), z, strip.i, column(step));
        });
  }

  // Adds Σ p_ij (z_j - z_i) over the near pairs, and takes them out of the pulls.
  FASTMLR_DEVICE void pull_near(int64_t j, uint32_t near, bool fresh) const {
    auto& pulls = shared.products.pulls.at;
    each_of(near, [&](int row, int column) {
      atomicOr(&shared.near_bits[column / kDepth][row], 1u << column % kDepth);
    });
    update_gradient(plan.original, j, fresh, [&](P& sum, auto others, int step, int64_t column) {
      const P own = P::read(plan.points(plan.original, strip.problem), strip.i, column);
#pragma unroll
      for (int r = 0; r < P::kRows; ++r) {
        for (uint32_t bits = shared.near_bits[step][P::row(r)]; bits; bits &= bits - 1) {
          const int k = __ffs(bits) - 1;
          const float pull = pulls[P::row(r)][step * kDepth + k];
#pragma unroll
          for (int c = 0; c < P::kColumns; ++c) {
            sum.at[r][c] += pull * (others(P::column(c), k) - own.at[r][c]);
          }
        }
      }
    });
    each_of(near, [&](int row, int column) { pulls[row][column] = 0; });
  }

  // Adds Σ p_ij z_j over the other pairs. The last tile also subtracts (Σ p_ij) z_i for them all.
  FASTMLR_DEVICE void pull_far(int64_t j, bool fresh, bool last) const {
    update_gradient(plan.centred, j, fresh, [&](P& sum, auto others, int step, int64_t column) {
      if (last && step == 0) {
        const P own = P::read(plan.points(plan.centred, strip.problem), strip.i, column);
        P::each([&](int r, int c) { sum.at[r][c] -= shared.totals[P::row(r)] * own.at[r][c]; });
      }
      const auto pulls = [&](int row, int k) {
        return shared.products.pulls.at[row][step * kDepth + k];
      };
      add_product(sum, pulls, others, plan.precise);
    });
  }

  FASTMLR_DEVICE void run() const {
    double stress = 0;
    float totals[P::kRows] = {};
    const Range others = strip.others();
    const int first = static_cast<int>(others.begin), last = static_cast<int>(others.end) - 1;
    for (int tile = first; tile <= last; ++tile) {
      const int64_t j = int64_t{tile} * kSize;
      uint32_t near;
      P patch = squared_distances(j, near);
      const uint32_t real = strip.real_pairs(j);
      near &= real;
      if (__syncthreads_or(near != 0)) correct_near(j, near, patch);

      strip.load_pairs(shared.pairs, j);
      finish_loads();
      stress += strip.pair_terms(shared.pairs, real, patch);
      float tile_totals[P::kRows] = {};
      P::each([&](int r, int c) {
        shared.products.pulls.at[P::row(r)][P::column(c)] = patch.at[r][c];
        if (patch.at[r][c] == 0) near &= ~strip.bit(r, c);  // equal points need no second pass
        if (!(near & strip.bit(r, c))) tile_totals[r] += patch.at[r][c];
      });
      const bool any_near = __syncthreads_or(near != 0);  // also frees Δ's memory
      if (!plan.job.gradient) continue;

#pragma unroll
      for (int r = 0; r < P::kRows; ++r) {
        totals[r] += tile_totals[r];
        if (tile == last) shared.totals.put(r, totals[r]);
      }
      if (any_near) pull_near(j, near, tile == first);
      pull_far(j, tile == first && !any_near, tile == last);
    }
    strip.write_term(shared.block_sum(stress));
  }
};

template <int kSize>
__global__ void __launch_bounds__(kThreads, kResident)
    stress_wide(const __grid_constant__ StressPlan plan) {
  WideBlock<kSize>{plan, Strip<kSize>::of_block(plan), shared_memory<WideShared<kSize>>()}.run();
}

}  // namespace fastmlr::gpu
