// What the stress kernels share: the plan, and the way from a tile's distances to its terms.
#pragma once

#include "cuda/common/product.cuh"
#include "cuda/ops/smacof_stress/job.h"

namespace fastmlr::gpu {

struct StressPlan {
  Stress job;
  int64_t stride;    // of the rows below
  int64_t tiles;     // along one side of the n × n pairs
  int64_t splits;    // blocks that share the pairs of one tile of points
  int64_t parts;     // blocks that share the coordinates of one split's gradient
  int64_t words;     // of a row of `planes`
  bool precise;      // whether points and pulls have a low plane
  float near_share;  // a pair is near if d² is less than this share of ‖z_i‖² + ‖z_j‖²

  float *original, *centred;  // [batch, n, stride], for wide points
  // [batch, n, words]: the centred points. If precise, 32 coordinates' low plane follows their
  // high.
  float* planes;
  float* norms;     // [batch, n] ‖centred_i‖²
  float* factors;   // [batch, n] centred_i / planes_i
  float* partials;  // [splits, batch, n, stride] parts of the gradient
  double* terms;    // [batch, tiles, splits] parts of the value

  FASTMLR_DEVICE Panel points(const float* data, int64_t problem) const {
    return {data + problem * job.n * stride, job.n, job.m, stride};
  }
  FASTMLR_DEVICE Panel packed(int64_t problem) const {
    return {planes + problem * job.n * words, job.n, words, words};
  }
};

// A block's work: the points from i on against a run of tiles of other points. It owns its rows of
// one partial gradient, so every distance is computed twice and nothing is added atomically.
template <int kSize>
struct Strip {
  const StressPlan& plan;
  int64_t part, split, i, problem;

  static FASTMLR_DEVICE Strip of_block(const StressPlan& plan) {
    Coordinates block{blockIdx.x};
    const int64_t part = block.take(plan.parts), split = block.take(plan.splits);
    const int64_t i = kSize * block.take(plan.tiles);
    return {plan, part, split, i, block.rest};
  }

  FASTMLR_DEVICE Range others() const { return {plan.tiles, split, plan.splits}; }

  FASTMLR_DEVICE float* partial() const {
    return plan.partials + (split * plan.job.batch + problem) * plan.job.n * plan.stride;
  }

  FASTMLR_DEVICE void write_term(double stress) const {
    if (thread_number() == 0 && part == 0) {
      plan.terms[(problem * plan.tiles + i / kSize) * plan.splits + split] = stress;
    }
  }

  // The bit of an entry in a set of a patch's entries.
  static FASTMLR_DEVICE uint32_t bit(int r, int c) {
    return 1u << (r * Patch<kSize>::kColumns + c);
  }

  // The entries of the tile at (i, j) that pair two different points.
  FASTMLR_DEVICE uint32_t real_pairs(int64_t j) const {
    using P = Patch<kSize>;
    const int rows = count_before(plan.job.n, i, kSize);
    const int columns = count_before(plan.job.n, j, kSize);
    if (rows == kSize && columns == kSize && i != j) return ~0u;
    uint32_t real = 0;
    P::each([&](int r, int c) {
      if (P::row(r) < rows && P::column(c) < columns && (i != j || P::row(r) != P::column(c))) {
        real |= bit(r, c);
      }
    });
    return real;
  }

  // Starts to load Δ at (i, j), Δ at (j, i), and the same of W.
  FASTMLR_DEVICE void load_pairs(Tile<kSize> (&tiles)[4], int64_t j) const {
    const Stress& job = plan.job;
#pragma unroll 1
    for (int tile = 0; tile < (job.weights.data ? 4 : 2); ++tile) {
      const bool back = tile % 2;
      tiles[tile].load(tile < 2 ? job.dissimilarity : job.weights, problem, job.n, job.n,
                       back ? j : i, back ? i : j);
    }
  }

  // Replaces each d² by the pull -(c_ij + c_ji), and returns the stress of the pairs (i, j).
  FASTMLR_DEVICE float pair_terms(const Tile<kSize> (&tiles)[4], uint32_t real,
                                  Patch<kSize>& patch) const {
    const bool weighted = plan.job.weights.data;
    float stress = 0;
    patch.each([&](int r, int c) {
      const int row = patch.row(r), column = patch.column(c);
      const float square = patch.at[r][c], inverse = square == 0 ? 0 : rsqrtf(square);
      const float rough = square * inverse;
      const float distance = __fmaf_rn(__fmaf_rn(-rough, rough, square), inverse * 0.5f, rough);
      const float error = distance - tiles[0].at[row][column];
      const float error_back = distance - tiles[1].at[column][row];
      const float force = weighted ? tiles[2].at[row][column] * error : error;
      const float force_back = weighted ? tiles[3].at[column][row] * error_back : error_back;
      const bool counts = real & bit(r, c);
      stress += counts ? force * error : 0;
      patch.at[r][c] = counts && square != 0 ? -2 * (force + force_back) * inverse : 0;
    });
    return stress;
  }
};

// Shared memory for sums along the rows of a tile, each of which spans two warps.
template <int kSize>
struct RowSums {
  float halves[2][kSize];

  // Every thread puts in its share of its row r. The sums can be read after a barrier.
  FASTMLR_DEVICE void put(int r, float share) {
    share = sum_lanes<4>(share);
    if (lane_number() % 4 == 0) halves[warp_number() % 2][Patch<kSize>::row(r)] = share;
  }

  FASTMLR_DEVICE float operator[](int row) const { return halves[0][row] + halves[1][row]; }
};

}  // namespace fastmlr::gpu
