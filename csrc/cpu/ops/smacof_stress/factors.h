// From the dot products of centred points to the stress, and to the factors of its gradient.
//
// With c_ij = ∂S/∂d_ij / (2 d_ij) for the unordered pair, half the gradient is Σ_j c_ij (z_i -
// z_j), which is (Σ_j c_ij) z_i - (C Z)_i. Both that and d² cancel for near pairs, so those are
// taken by direct differences of the original coordinates.
#pragma once

#include "cpu/common/block_pairs.h"
#include "cpu/common/tile.h"
#include "cpu/ops/smacof_stress/plan.h"
#include "cpu/ops/smacof_stress/scale.h"

namespace fastmlr::FASTMLR_ISA {

constexpr int64_t kLongestBlock = 128;
// Δ and W are copied a few rows at a time, into a strip that stays in the L1 cache.
constexpr int64_t kStripRows = 16, kStripFloats = kStripRows * padded_stride(4 * kLongestBlock);

// One problem of the batch. All but `original` and `pairs` are in scaled units.
struct Points {
  int64_t m;
  Scale scale;
  const float* original;  // [n, m]
  int pair_count;
  Matrix pairs[4];  // Δ and Δᵀ, and with weights also W and Wᵀ
  float* norms;     // [n] of the centred points, squared; then zeros to the end of the vector
  float* totals;    // [n] Σ_j c_ij, with room for whole vectors
  Tile pull;        // [n, m] C Z
  bool with_gradient;
};

// Finds the scale, and writes a point amid the others to `centre` [m].
Points points_of(const StressPlan& plan, int64_t problem, float* centre, float* norms,
                 float* totals, Tile pull);

// Writes some columns of point i, scaled and centred, and zeros to the end of the last vector.
inline void centre_point(const Points& points, const float* centre, int64_t i, int64_t left,
                         int64_t columns, float* __restrict centred) {
  const float scale = points.scale.factor, *point = points.original + i * points.m + left;
  store(centred + round_up(columns, kLanes) - kLanes, Vec{});
  for (int64_t c = 0; c < columns; ++c) centred[c] = point[c] * scale - centre[left + c];
}

// Turns a pair of blocks' dot products into C, adds its sums to the totals, and returns the pair's
// stress. Near pairs go to `pull` at once and get a c of 0. A block that meets itself has only its
// upper triangle read and written.
float find_factors(const Points& points, BlockPair pair, Tile factors, float* strip);

// The kernel for few points of many dimensions.
void few_long_rows_stress(const StressPlan& plan, Context& context);

}  // namespace fastmlr::FASTMLR_ISA
