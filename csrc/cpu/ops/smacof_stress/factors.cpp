#include "cpu/ops/smacof_stress/factors.h"

#include "cpu/common/rows.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

// Below this share of ‖z_i‖² + ‖z_j‖², the product has cancelled too many of d²'s digits.
constexpr float kNear = 1.0f / 16;

constexpr int64_t strip_stride(bool weighted) {
  return padded_stride((weighted ? 4 : 2) * kLongestBlock);
}

// What a pair of blocks reads and writes beside the points. The rows of all have one stride.
struct PairTiles {
  BlockPair pair;
  int64_t stride;
  float* factors;  // [rows, columns] dot products at first, then C
  float* strip;    // [kStripRows, 2 or 4, columns] some rows of Δ, Δᵀ, and with weights W and Wᵀ

  // The first of a row's 2 or 4 parts in the strip.
  template <bool weighted>
  float* given(int64_t row) const {
    return strip + static_cast<uint64_t>(row) % kStripRows * strip_stride(weighted);
  }

  // The lanes that are pairs. A block that meets itself has those above the diagonal.
  FASTMLR_INLINE Mask valid(int64_t row, int64_t column) const {
    const Mask at = lane_numbers() + static_cast<int32_t>(column);
    return (at < static_cast<int32_t>(pair.columns.length)) &
           (at > static_cast<int32_t>(pair.diagonal() ? row : -1));
  }
};

struct Terms {
  Vec stress, factor;  // of both orders of each pair; c
};

template <bool weighted>
FASTMLR_INLINE Terms pair_terms(const float* given, Vec squares, float unit) {
  const Root distance = square_root(squares);
  const Vec error = distance.value * unit - load(given);
  const Vec error_back = distance.value * unit - load(given + kLongestBlock);
  const Vec force = weighted ? load(given + 2 * kLongestBlock) * error : error;
  const Vec force_back = weighted ? load(given + 3 * kLongestBlock) * error_back : error_back;
  return {force * error + force_back * error_back,
          keep(squares != 0, (force + force_back) * distance.inverse)};
}

// pull_i -= factor (z_i - z_j), from the original coordinates.
void pull_directly(const Points& points, int64_t i, int64_t j, float factor) {
  const float *from = points.original + i * points.m, *to = points.original + j * points.m;
  const float scale = points.scale.factor;
  float* __restrict pull = points.pull.row(i);
  for (int64_t c = 0; c < points.m; ++c) pull[c] -= factor * ((from[c] - to[c]) * scale);
}

// pair_terms where some lanes are near. Those are finished here, and their factors come back as 0.
template <bool weighted>
__attribute__((noinline)) Terms near_terms(const Points& points, const PairTiles& tiles,
                                           int64_t row, int64_t column, Vec squares, Mask near) {
  const int64_t m = points.m;
  const int64_t i = tiles.pair.rows.start + row, j = tiles.pair.columns.start + column;
  const auto scaled_square = [scale = points.scale.factor](auto x, auto y) {
    const auto gap = (x - y) * scale;
    return gap * gap;
  };
  for (uint32_t lanes = to_bits(near); lanes; lanes &= lanes - 1) {
    const int lane = __builtin_ctz(lanes);
    const float exact =
        sum_terms(points.original + i * m, points.original + (j + lane) * m, m, scaled_square);
    squares = lane_numbers() == lane ? splat(exact) : squares;
  }
  const Terms terms =
      pair_terms<weighted>(tiles.given<weighted>(row) + column, squares, points.scale.inverse);
  if (points.with_gradient) {
    for (uint32_t lanes = to_bits(near & (terms.factor != 0)); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      pull_directly(points, i, j + lane, terms.factor[lane]);
      pull_directly(points, j + lane, i, terms.factor[lane]);
    }
  }
  return {terms.stress, keep(~near, terms.factor)};
}

// Where `masked` is false, every lane of every vector is a pair.
template <bool weighted, bool masked>
float fill_factors(const Points& points, const PairTiles& shared_tiles) {
  const PairTiles tiles = shared_tiles;  // a local copy stays in registers across the stores below
  const Block rows = tiles.pair.rows, columns = tiles.pair.columns;
  const float* column_norms = points.norms + columns.start;
  const float unit = points.scale.inverse;
  Vec stress{}, column_totals[kLongestBlock / kLanes] = {};
  for (int64_t row = 0; row < rows.length; ++row) {
    const float norm = points.norms[rows.start + row];
    Vec row_stress{}, row_total{};
    const int64_t first = masked && tiles.pair.diagonal() ? row / kLanes * kLanes : 0;
    float* given = tiles.given<weighted>(row);
    for (int which = 0; row % kStripRows == 0 && which < (weighted ? 4 : 2); ++which) {
      pack(shifted(points.pairs[which], 0, rows.start + row, columns.start + first),
           smaller(kStripRows, rows.length - row), columns.length - first,
           {given + which * kLongestBlock + first, strip_stride(weighted)});
    }
    for (int64_t column = first; column < columns.length; column += kLanes) {
      const int64_t at = row * tiles.stride + column;
      const Vec norms = norm + load(column_norms + column);
      const Vec squares = norms - 2 * load(tiles.factors + at);
      const Mask valid = masked ? tiles.valid(row, column) : ~Mask{};
      const Mask near = valid & (squares < kNear * norms);
      Terms terms;
      if (to_bits(near)) [[unlikely]] {
        terms = near_terms<weighted>(points, shared_tiles, row, column, squares, near);
      } else {
        terms = pair_terms<weighted>(given + column, squares, unit);
      }
      const Vec factor = keep(valid, terms.factor);
      store(tiles.factors + at, factor);
      row_stress += keep(valid, terms.stress);
      row_total += factor;
      column_totals[static_cast<uint64_t>(column) / kLanes] += factor;
    }
    stress += row_stress;
    points.totals[rows.start + row] += sum(row_total);
  }
  for (int64_t column = 0; column < columns.length; column += kLanes) {
    float* target = points.totals + columns.start + column;
    store(target, load(target) + column_totals[column / kLanes]);
  }
  return sum(stress);
}

// Any point amid the others will do, so this is the mean of a sample, in scaled units. A NaN spoils
// every output anyway.
void find_centre(const float* z, int64_t n, int64_t m, float scale, float* __restrict centre) {
  const int64_t count = smaller(n, 32);
  std::memset(centre, 0, m * sizeof(float));
  for (int64_t sample = 1; sample < count; ++sample) {
    const float* point = z + sample * n / count * m;
    for (int64_t c = 0; c < m; ++c) centre[c] += point[c] * scale - z[c] * scale;
  }
  for (int64_t c = 0; c < m; ++c) centre[c] = z[c] * scale + centre[c] / count;
}

}  // namespace

Points points_of(const StressPlan& plan, int64_t problem, float* centre, float* norms,
                 float* totals, Tile pull) {
  const int64_t n = plan.n, m = plan.m;
  const bool weighted = plan.weighting == Weighting::given;
  const float* z = plan.z + problem * n * m;
  const Scale scale = scale_of(z, n * m);
  find_centre(z, n, m, scale.factor, centre);
  const Matrix delta = shifted(plan.dissimilarity, problem, 0, 0);
  const Matrix weights = weighted ? shifted(plan.weights, problem, 0, 0) : Matrix{};
  std::memset(totals, 0, round_up(n, kLanes) * sizeof(float));
  store(norms + round_up(n, kLanes) - kLanes, Vec{});
  return {.m = m,
          .scale = scale,
          .original = z,
          .pair_count = weighted ? 4 : 2,
          .pairs = {delta, transposed(delta), weights, transposed(weights)},
          .norms = norms,
          .totals = totals,
          .pull = pull,
          .with_gradient = plan.gradient_mode == Gradient::wanted};
}

float find_factors(const Points& points, BlockPair pair, Tile factors, float* strip) {
  const PairTiles tiles{pair, factors.stride, factors.data, strip};
  const bool masked = pair.diagonal() || pair.columns.length % kLanes;
  if (points.pair_count == 4) {
    return masked ? fill_factors<true, true>(points, tiles)
                  : fill_factors<true, false>(points, tiles);
  }
  return masked ? fill_factors<false, true>(points, tiles)
                : fill_factors<false, false>(points, tiles);
}

}  // namespace fastmlr::FASTMLR_ISA
