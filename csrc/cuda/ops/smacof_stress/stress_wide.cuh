// Stress of points with many coordinates, by two products a tile: Z Zᵀ, then pulls times Z.
//
// With the pull p_ij = -(c_ij + c_ji), the gradient is Σ_j p_ij z_j - (Σ_j p_ij) z_i. Both products
// cancel for near pairs, so those are taken by direct differences of the original coordinates.
#pragma once

#include "cuda/common/planes.cuh"
#include "cuda/ops/smacof_stress/stress_pairs.cuh"

namespace fastmlr::gpu {

constexpr int kLowOffset = kDepth / 2;  // words from a point's high plane to its low one

template <int kSize>
struct WideShared {
  struct Products {
    Tile<kSize> pulls;  // in turn: the near pairs' d², the pulls, and their two planes
    Pipeline<kSize> pipeline;
  };
  // Δ and W are needed only between the two products.
  union {
    Products products;
    Tile<kSize> pairs[4];
  };
  float norms[2 * kSize], factors[2 * kSize];  // of the rows, then of the columns
  float pull_factors[2][kSize];                // of the planes of each half of a row of pulls
  uint32_t near_bits[kSize / kDepth][kSize];   // for each step and row, the near pairs that pull
  RowSums<kSize> totals;
  BlockSum block_sum;
};

template <int kSize>
struct WideBlock {
  using P = Patch<kSize>;
  using Stage = Operand<kSize, Over::columns>;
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
      const int64_t at = strip.problem * plan.job.n + point;
      copy_async<1>(shared.norms + slot, plan.norms + at, 1);
      copy_async<1>(shared.factors + slot, plan.factors + at, 1);
    }
    const Panel z = plan.packed(strip.problem);
    P patch;
    shared.products.pipeline.template stream<Over::columns>(
        z, strip.i, z, j, 0, z.columns / kDepth, [&](Stage own, Stage others) {
          const Planes a{&own(P::top(), 0), Stage::kStride, kLowOffset};
          const Planes b{&others(P::left(), 0), Stage::kStride, kLowOffset};
          const auto add = [&](const P& part) {
            P::each([&](int r, int c) { patch.at[r][c] += part.at[r][c]; });
          };
          if (plan.precise) {
            add(plane_product<kSize, Over::columns, true, 2>(a, b));
          } else {
            add(plane_product<kSize, Over::columns, false, 4>(a, b));
          }
        });
    near = 0;
    P::each([&](int r, int c) {
      const int row = P::row(r), column = kSize + P::column(c);
      const float norms = shared.norms[row] + shared.norms[column];
      patch.at[r][c] = norms + patch.at[r][c] * shared.factors[column] * (-2 * shared.factors[row]);
      if (patch.at[r][c] < plan.near_share * norms) near |= strip.bit(r, c);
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

  // This block's part of the coordinates: how many tiles it has, and where each starts.
  FASTMLR_DEVICE int own_tiles() const {
    const int tiles = static_cast<int>(ceil_div(plan.job.m, kSize));
    const int parts = static_cast<int>(plan.parts);
    return (tiles - static_cast<int>(strip.part) + parts - 1) / parts;
  }
  FASTMLR_DEVICE int64_t column_of(int tile) const {
    return int64_t{tile * static_cast<int>(plan.parts) + static_cast<int>(strip.part)} * kSize;
  }

  // Adds Σ p_ij (z_j - z_i) over the near pairs to the partial gradient, or starts it if `fresh`.
  // Returns the other pairs' pulls.
  FASTMLR_DEVICE P pull_near(int64_t j, uint32_t near, const P& patch, bool fresh) const {
    constexpr int kSteps = kSize / kDepth;
    auto& pulls = shared.products.pulls.at;
    P::each([&](int r, int c) { pulls[P::row(r)][P::column(c)] = patch.at[r][c]; });
    each_of(near, [&](int row, int column) {
      atomicOr(&shared.near_bits[column / kDepth][row], 1u << column % kDepth);
    });
    const Panel z = plan.points(plan.original, strip.problem);
    P sum;
    shared.products.pipeline.template run<Over::rows>(
        own_tiles() * kSteps,
        [&](int turn, auto others, auto) {
          others.load(z, column_of(turn / kSteps), j + turn % kSteps * kDepth);
        },
        [&](int turn, auto others, auto) {
          const int step = turn % kSteps;
          const int64_t column = column_of(turn / kSteps);
          if (step == 0) {
            sum = fresh ? P{} : P::read(plan.points(strip.partial(), 0), strip.i, column);
          }
          const P own = P::read(z, strip.i, column);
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
          if (step == kSteps - 1) sum.write(strip.partial(), z, strip.i, column);
        });
    P far;
    P::each([&](int r, int c) {
      far.at[r][c] = near & strip.bit(r, c) ? 0 : pulls[P::row(r)][P::column(c)];
    });
    __syncthreads();  // before the planes overwrite the pulls
    return far;
  }

  // Stores the pulls as planes, with the other points' factors taken in, and adds up their rows.
  FASTMLR_DEVICE void split_pulls(P& patch, float (&totals)[P::kRows]) const {
    if (!plan.precise) {  // the totals must be those of what the product sees
      float dropped;
      P::each([&](int r, int c) { split(patch.at[r][c], patch.at[r][c], dropped); });
    }
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) {
      float total = 0, largest = 0;
#pragma unroll
      for (int c = 0; c < P::kColumns; ++c) {
        total += patch.at[r][c];
        patch.at[r][c] *= shared.factors[kSize + P::column(c)];
        largest = fmaxf(largest, fabsf(patch.at[r][c]));
      }
      totals[r] += total;
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      const Stretch stretch(fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2)));
      if (lane_number() % 4 == 0) shared.pull_factors[warp_number() % 2][P::row(r)] = stretch.down;
#pragma unroll
      for (int c = 0; c < P::kColumns; c += 2) {
        store_planes(&shared.products.pulls.at[P::row(r)][P::column(c) / 2], kSize / 2,
                     patch.at[r][c] * stretch.up, patch.at[r][c + 1] * stretch.up, plan.precise);
      }
    }
  }

  // Adds Σ p_ij z_j over the other pairs. The last tile also subtracts (Σ p_ij) z_i for them all.
  FASTMLR_DEVICE void pull_far(int64_t j, bool fresh, bool last) const {
    const Panel z = plan.packed(strip.problem), partial = plan.points(strip.partial(), 0);
    const bool two_stages = plan.precise && kSize > kDepth;  // hold a tile's coordinates
    shared.products.pipeline.template run<Over::columns>(
        own_tiles(),
        [&](int tile, Stage first, Stage second) {
          first.load(z, j, plan.precise ? column_of(tile) : column_of(tile) / 2);
          if (two_stages) second.load(z, j, column_of(tile) + kDepth);
        },
        [&](int tile, Stage first, Stage second) {
          const int64_t column = column_of(tile);
          P sum = fresh ? P{} : P::read(partial, strip.i, column);
          if (last) {
            const P own = P::read(plan.points(plan.centred, strip.problem), strip.i, column);
            P::each([&](int r, int c) { sum.at[r][c] -= shared.totals[P::row(r)] * own.at[r][c]; });
          }
          const float* others = two_stages && P::left() ? second.data : &first(0, P::left() / 2);
#pragma unroll 1
          for (int half = 0; half < 2; ++half) {
            const Planes a{&shared.products.pulls.at[P::top()][half * kSize / 4],
                           Tile<kSize>::kStride, kSize / 2};
            const Planes b{others + half * kSize / 2 * Stage::kStride, Stage::kStride, kLowOffset};
            const auto add = [&](const P& part) {
              P::each([&](int r, int c) {
                sum.at[r][c] += part.at[r][c] * shared.pull_factors[half][P::row(r)];
              });
            };
            if (plan.precise) {
              add(plane_product<kSize, Over::rows, true, kSize / 32>(a, b));
            } else {
              add(plane_product<kSize, Over::rows, false, kSize / 32>(a, b));
            }
          }
          sum.write(strip.partial(), partial, strip.i, column);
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
      if (near) {
        P::each([&](int r, int c) {
          if (patch.at[r][c] == 0) near &= ~strip.bit(r, c);  // equal points need no second pass
        });
      }
      const bool any_near = __syncthreads_or(near != 0);  // also frees Δ's memory
      if (!plan.job.gradient) continue;

      if (any_near) patch = pull_near(j, near, patch, tile == first);
      split_pulls(patch, totals);
      if (tile == last) {
#pragma unroll
        for (int r = 0; r < P::kRows; ++r) shared.totals.put(r, totals[r]);
      }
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
