// SMACOF stress and its gradient in one pass over the upper triangle of block pairs.
//
// With c_ij = ∂S/∂d_ij / d_ij for the unordered pair, the gradient is Σ_j c_ij (z_i - z_j), which
// is (Σ_j c_ij) z_i - (C Z)_i. So a pair of blocks costs three products: Z Zᵀ, C Z and Cᵀ Z.
#include "cpu/common/rows.h"
#include "cpu/common/schedule.h"
#include "cpu/common/tile.h"
#include "cpu/ops/smacof_stress/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kBlock = 128;
// Below this share of ‖z_i‖² + ‖z_j‖², the product has cancelled too many of d²'s digits.
constexpr float kNear = 1.0f / 16;

// One problem of the batch.
struct Points {
  int64_t m;
  const float* original;  // [n, m]
  Tile centred;           // [n, m]
  float* columns;         // each block transposed, [blocks, m, block_stride]
  int64_t block_stride;
  float* norms;   // [n] ‖centred_i‖²
  Tile pull;      // [n, m] C Z
  float* totals;  // [n] Σ_j c_ij
  bool with_gradient;

  Tile transposed_block(int64_t block) const {
    return {columns + block * m * block_stride, block_stride};
  }
};

// Rows i to i + rows - 1 against rows j to j + columns - 1. A block that meets itself computes its
// whole square, so it updates only the row side and its stress counts half.
struct Pair {
  int64_t i, j, rows, columns;
  Tile others;                                  // [m, columns] the column side's points
  Tile delta, delta_back, weight, weight_back;  // [rows, columns] of Δ, Δᵀ, W and Wᵀ
  Tile scratch;

  bool diagonal() const { return i == j; }

  FASTMLR_INLINE Mask valid(int64_t row, int64_t column) const {
    const Mask at = lane_numbers() + static_cast<int32_t>(column);
    return (at < static_cast<int32_t>(columns)) & (at != static_cast<int32_t>(i == j ? row : -1));
  }
};

// Adds both orders of a vector of pairs to `stress`, and returns their c.
template <bool weighted>
FASTMLR_INLINE Vec pair_terms(const Pair& pair, int64_t row, int64_t column, Vec squares,
                              Mask valid, Vec& stress) {
  const int64_t at = row * pair.delta.stride + column;
  const Vec distance = square_root(squares);
  const Vec error = distance - load(pair.delta.data + at);
  const Vec error_back = distance - load(pair.delta_back.data + at);
  const Vec force = weighted ? load(pair.weight.data + at) * error : error;
  const Vec force_back = weighted ? load(pair.weight_back.data + at) * error_back : error_back;
  stress += keep(valid, force * error + force_back * error_back);
  return keep(valid & (distance != 0), 2 * (force + force_back) / distance);
}

// pull_i -= factor (z_i - z_j), from the original coordinates.
void pull_directly(const Points& points, int64_t i, int64_t j, float factor) {
  const float *from = points.original + i * points.m, *to = points.original + j * points.m;
  float* __restrict pull = points.pull.row(i);
  for (int64_t c = 0; c < points.m; ++c) pull[c] -= factor * (from[c] - to[c]);
}

// pair_terms where some lanes are near. Those are finished here and come back as 0.
template <bool weighted>
__attribute__((noinline)) Vec near_terms(const Points& points, const Pair& pair, int64_t row,
                                         int64_t column, Vec squares, Mask near, Vec& stress) {
  const int64_t m = points.m, i = pair.i + row, j = pair.j + column;
  for (uint32_t lanes = to_bits(near); lanes; lanes &= lanes - 1) {
    const int lane = __builtin_ctz(lanes);
    const float exact =
        squared_distance(points.original + i * m, points.original + (j + lane) * m, m);
    squares = lane_numbers() == lane ? splat(exact) : squares;
  }
  const Vec factor =
      pair_terms<weighted>(pair, row, column, squares, pair.valid(row, column), stress);
  if (points.with_gradient) {
    for (uint32_t lanes = to_bits(near & (factor != 0)); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      pull_directly(points, i, j + lane, factor[lane]);
      if (!pair.diagonal()) pull_directly(points, j + lane, i, factor[lane]);
    }
  }
  return keep(~near, factor);
}

template <bool weighted>
float pair_stress(const Points& points, const Pair& shared_pair) {
  const Pair pair = shared_pair;   // a local copy stays in registers across the stores below
  const Tile tile = pair.scratch;  // dot products, then C
  const Tile left = points.centred.from(pair.i, 0), right = points.centred.from(pair.j, 0);
  multiply(left, pair.others, pair.rows, pair.columns, points.m, tile, Into::overwrite);

  Vec stress{}, column_totals[kBlock / kLanes] = {};
  const float* column_norms = points.norms + pair.j;
  for (int64_t row = 0; row < pair.rows; ++row) {
    const float norm = points.norms[pair.i + row];
    Vec row_stress{}, row_total{};
    for (int64_t column = 0; column < pair.columns; column += kLanes) {
      const Vec norms = norm + load(column_norms + column);
      const Vec squares = norms - 2 * load(tile.row(row) + column);
      const Mask valid = pair.valid(row, column), near = valid & (squares < kNear * norms);
      Vec factor;
      if (to_bits(near)) [[unlikely]] {
        Vec near_stress{};
        factor = near_terms<weighted>(points, shared_pair, row, column, squares, near, near_stress);
        row_stress += near_stress;
      } else {
        factor = pair_terms<weighted>(pair, row, column, squares, valid, row_stress);
      }
      store(tile.row(row) + column, factor);
      row_total += factor;
      column_totals[column / kLanes] += factor;
    }
    stress += row_stress;
    points.totals[pair.i + row] += sum(row_total);
  }

  if (!points.with_gradient) return sum(stress);
  multiply(tile, right, pair.rows, points.m, pair.columns, points.pull.from(pair.i, 0), Into::add);
  if (!pair.diagonal()) {
    multiply(transposed(tile), left, pair.columns, points.m, pair.rows, points.pull.from(pair.j, 0),
             Into::add);
    for (int64_t column = 0; column < pair.columns; column += kLanes) {
      float* target = points.totals + pair.j + column;
      store(target, load(target) + column_totals[column / kLanes]);
    }
  }
  return sum(stress);
}

// Any point amid the others will do, so this is the mean of a sample. A NaN spoils every output
// anyway.
void find_centre(const float* z, int64_t n, int64_t m, float* __restrict centre) {
  const int64_t count = smaller(n, 64);
  std::memset(centre, 0, m * sizeof(float));
  for (int64_t sample = 1; sample < count; ++sample) {
    const float* point = z + sample * n / count * m;
    for (int64_t c = 0; c < m; ++c) centre[c] += point[c] - z[c];
  }
  for (int64_t c = 0; c < m; ++c) centre[c] = z[c] + centre[c] / count;
}

void prepare_block(const Points& points, const float* centre, int64_t block, int64_t start,
                   int64_t length) {
  const int64_t m = points.m, padded = round_up(length, kLanes);
  for (int64_t i = start; i < start + length; ++i) {
    float* __restrict centred = points.centred.row(i);
    store(centred + round_up(m, kLanes) - kLanes, Vec{});
    for (int64_t c = 0; c < m; ++c) centred[c] = points.original[i * m + c] - centre[c];
    points.norms[i] = dot(centred, centred, m);
  }
  for (int64_t i = length; i < padded; ++i) points.norms[start + i] = 0;
  std::memset(points.totals + start, 0, padded * sizeof(float));
  pack(transposed(points.centred.from(start, 0)), m, length, points.transposed_block(block));
  if (points.with_gradient) {
    std::memset(points.pull.row(start), 0, length * points.pull.stride * sizeof(float));
  }
}

void write_gradient(const Points& points, int64_t begin, int64_t end, float* gradient) {
  const int64_t m = points.m;
  for (int64_t i = begin; i < end; ++i) {
    float* __restrict out = gradient + i * m;
    const float* pull = points.pull.row(i);
    const float total = points.totals[i], *centred = points.centred.row(i);
    for (int64_t c = 0; c < m; ++c) out[c] = total * centred[c] - pull[c];
  }
}

}  // namespace

void wide_stress(const StressPlan& plan, Context& context) {
  const int64_t n = plan.n, m = plan.m;
  const bool weighted = plan.weighting == Weighting::given;
  const bool with_gradient = plan.gradient_mode == Gradient::wanted;
  const Batch batch(plan.batch, 1.5 * n * n * (m + 16), context.threads);
  const Blocks blocks(n, kBlock, batch.team_size);
  const int64_t stride = padded_stride(m), block_stride = padded_stride(blocks.longest());
  const int64_t tile_size = blocks.longest() * block_stride;
  const Buffers<float> centres(context, batch.slots, m), centred(context, batch.slots, n * stride),
      columns(context, batch.slots, blocks.count() * m * block_stride),
      norms(context, batch.slots, round_up(n, kLanes)),
      totals(context, batch.slots, round_up(n, kLanes)),
      pull(context, batch.slots, with_gradient ? n * stride : 0),
      tiles(context, batch.workers(), (weighted ? 5 : 3) * tile_size);
  const Buffers<double> block_stress(context, batch.slots, blocks.count());
  if (context.sizing()) return;

  batch.run([&](int64_t problem, int slot, Team team) {
    const Points points{.m = m,
                        .original = plan.z + problem * n * m,
                        .centred = {centred[slot], stride},
                        .columns = columns[slot],
                        .block_stride = block_stride,
                        .norms = norms[slot],
                        .pull = {pull[slot], stride},
                        .totals = totals[slot],
                        .with_gradient = with_gradient};
    find_centre(points.original, n, m, centres[slot]);
    team.run(blocks.count(), [&](int64_t block, int) {
      prepare_block(points, centres[slot], block, blocks.start(block), blocks.length(block));
      block_stress[slot][block] = 0;
    });

    blocks.for_each_pair(team, [&](int64_t row_block, int64_t column_block, int worker) {
      const int64_t i = blocks.start(row_block), rows = blocks.length(row_block);
      const int64_t j = blocks.start(column_block), length = blocks.length(column_block);
      Tile free{tiles[worker], block_stride};
      const auto next_tile = [&] {
        return std::exchange(free, {free.data + tile_size, block_stride});
      };
      const auto read = [&](Matrix matrix) {
        const Tile tile = next_tile();
        pack(shifted(matrix, problem, i, j), rows, length, tile);
        return tile;
      };
      const Pair pair{.i = i,
                      .j = j,
                      .rows = rows,
                      .columns = length,
                      .others = points.transposed_block(column_block),
                      .delta = read(plan.dissimilarity),
                      .delta_back = read(transposed(plan.dissimilarity)),
                      .weight = weighted ? read(plan.weights) : Tile{},
                      .weight_back = weighted ? read(transposed(plan.weights)) : Tile{},
                      .scratch = next_tile()};
      const double stress =
          weighted ? pair_stress<true>(points, pair) : pair_stress<false>(points, pair);
      block_stress[slot][row_block] += pair.diagonal() ? stress / 2 : stress;
    });

    plan.value[problem] = static_cast<float>(
        sum_in_double(blocks.count(), [&](int64_t block) { return block_stress[slot][block]; }));
    if (!with_gradient) return;
    team.run(blocks.count(), [&](int64_t block, int) {
      write_gradient(points, blocks.start(block), blocks.start(block + 1),
                     plan.gradient + problem * n * m);
    });
  });
}

}  // namespace fastmlr::FASTMLR_ISA
