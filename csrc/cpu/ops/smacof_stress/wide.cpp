// SMACOF stress and its gradient in one pass over the upper triangle of block pairs.
//
// With c_ij = ∂S/∂d_ij / (2 d_ij) for the unordered pair, half the gradient is Σ_j c_ij (z_i -
// z_j), which is (Σ_j c_ij) z_i - (C Z)_i. So a pair of blocks costs three products: Z Zᵀ, C Z and
// Cᵀ Z.
#include <numeric>

#include "cpu/common/blocks.h"
#include "cpu/common/rows.h"
#include "cpu/common/tile.h"
#include "cpu/ops/smacof_stress/plan.h"
#include "cpu/ops/smacof_stress/scale.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kLongestBlock = 128;
constexpr int kMostParts = 4;
constexpr int64_t kStrip = 16;  // rows of Δ that are copied at a time: they stay in the L1 cache
// Below this share of ‖z_i‖² + ‖z_j‖², the product has cancelled too many of d²'s digits.
constexpr float kNear = 1.0f / 16;

constexpr int64_t strip_stride(bool weighted) {
  return padded_stride((weighted ? 4 : 2) * kLongestBlock);
}

// One problem of the batch. All but `original` are in scaled units.
struct Points {
  int64_t m;
  Scale scale;
  const float* original;  // [n, m]
  Tile centred;           // [n, m]
  float* columns;         // each block transposed, [blocks, m, block_stride]
  int64_t block_stride;
  float* norms;   // [n] ‖centred_i‖²
  Tile pull;      // [n, m] C Z
  float* totals;  // [n] Σ_j c_ij
  bool with_gradient;

  Tile transposed_block(Block block) const {
    return {columns + block.number * m * block_stride, block_stride};
  }
};

// What a pair of blocks reads and writes beside the points. The rows of all have one stride.
struct PairTiles {
  BlockPair pair;
  int64_t stride;
  float* factors;  // [rows, columns] dot products at first, then C
  float* strip;    // [kStrip, 2 or 4, columns] some rows of Δ, Δᵀ, and with weights W and Wᵀ

  // The first of a row's 2 or 4 parts in the strip.
  template <bool weighted>
  float* given(int64_t row) const {
    return strip + static_cast<uint64_t>(row) % kStrip * strip_stride(weighted);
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

// Turns the dot products into C, adds its sums to the totals, and returns the stress. Where
// `masked` is false, every lane of every vector is a pair.
template <bool weighted, bool masked>
float find_factors(const Points& points, const Matrix* pairs, const PairTiles& shared_tiles) {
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
    for (int which = 0; row % kStrip == 0 && which < (weighted ? 4 : 2); ++which) {
      pack(shifted(pairs[which], 0, rows.start + row, columns.start + first),
           smaller(kStrip, rows.length - row), columns.length - first,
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

// Returns the pair's part of the stress. `pairs` are Δ and Δᵀ, and with weights also W and Wᵀ.
template <bool weighted>
double pair_stress(const Points& points, const Matrix* pairs, BlockPair pair, BlockPair next,
                   float* scratch, float* strip) {
  const int64_t m = points.m, stride = points.block_stride;
  const Block rows = pair.rows, columns = pair.columns;
  const bool new_rows = next.rows.number != rows.number;
  const bool new_columns = next.columns.number != columns.number;
  Ahead ahead((points.with_gradient ? 3 : 1) * rows.length * columns.length * m /
              (pair.diagonal() ? 2 : 1));
  const auto list_points = [&](Block block) {
    ahead.add(points.centred.from(block.start, 0), block.length, m);
    if (points.with_gradient) ahead.add(points.pull.from(block.start, 0), block.length, m);
  };
  for (int which = 0; (new_rows || new_columns) && which < (weighted ? 4 : 2);
       which += next.diagonal() ? 2 : 1) {
    ahead.add(shifted(pairs[which], 0, next.rows.start, next.columns.start), next.rows.length,
              next.columns.length);
  }
  if (new_rows) list_points(next.rows);
  if (new_columns) {
    ahead.add(points.transposed_block(next.columns), m, next.columns.length);
    if (points.with_gradient) list_points(next.columns);
  }

  const PairTiles tiles{pair, stride, scratch, strip};
  const Tile factors{scratch, stride};
  const Tile left = points.centred.from(rows.start, 0),
             right = points.centred.from(columns.start, 0);
  const Tile others = points.transposed_block(columns);
  if (pair.diagonal()) {
    multiply_upper(left, others, rows.length, m, factors, Into::overwrite, &ahead);
  } else {
    multiply(left, others, rows.length, columns.length, m, factors, Into::overwrite, &ahead);
  }
  const double stress = pair.diagonal() || columns.length % kLanes
                            ? find_factors<weighted, true>(points, pairs, tiles)
                            : find_factors<weighted, false>(points, pairs, tiles);
  if (points.with_gradient) {
    if (pair.diagonal()) mirror_upper(factors, rows.length);
    multiply(factors, right, rows.length, m, columns.length, points.pull.from(rows.start, 0),
             Into::add, &ahead);
    if (!pair.diagonal()) {
      multiply(transposed(factors), left, columns.length, m, rows.length,
               points.pull.from(columns.start, 0), Into::add, &ahead);
    }
  }
  return stress;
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

void prepare_block(const Points& points, const float* centre, Block block) {
  const int64_t m = points.m, start = block.start, padded = round_up(block.length, kLanes);
  const float scale = points.scale.factor;
  for (int64_t i = start; i < start + block.length; ++i) {
    float* __restrict centred = points.centred.row(i);
    store(centred + round_up(m, kLanes) - kLanes, Vec{});
    for (int64_t c = 0; c < m; ++c) centred[c] = points.original[i * m + c] * scale - centre[c];
    points.norms[i] = dot(centred, centred, round_up(m, kLanes));
  }
  for (int64_t i = block.length; i < padded; ++i) points.norms[start + i] = 0;
  std::memset(points.totals + start, 0, padded * sizeof(float));
  pack(transposed(points.centred.from(start, 0)), m, block.length, points.transposed_block(block));
  if (points.with_gradient) {
    std::memset(points.pull.row(start), 0, block.length * points.pull.stride * sizeof(float));
  }
}

// Adds up the gradients of `count` parts. C has the scale's inverse and the points have the scale,
// so the result is in the caller's units.
void write_gradient(const Points* parts, int count, Block block, const Tile centred,
                    float* gradient) {
  const int64_t m = parts->m;
  for (int64_t i = block.start; i < block.start + block.length; ++i) {
    float total = 0;
    for (int part = 0; part < count; ++part) total += parts[part].totals[i];
    float* __restrict out = gradient + i * m;
    const float *point = centred.row(i), *pull = parts->pull.row(i);
    for (int64_t c = 0; c < m; ++c) out[c] = 2 * (total * point[c] - pull[c]);
    for (int part = 1; part < count; ++part) {
      pull = parts[part].pull.row(i);
      for (int64_t c = 0; c < m; ++c) out[c] -= 2 * pull[c];
    }
  }
}

// The longest block for which the cache holds a pair's five blocks of points and its square tiles,
// and those of the next pair too. Where none does, long blocks at least need the fewest reloads.
int64_t block_length(int64_t m, Weighting weighting, int64_t cache_bytes) {
  const int64_t squares = weighting == Weighting::given ? 9 : 5;
  for (int64_t length = kLongestBlock; length >= 64; length -= 32) {
    if ((7 * m + squares * length) * length * 4 <= cache_bytes) return length;
  }
  return kLongestBlock;
}

// A few blocks cannot keep threads busy without their waiting for each other, and for the rows that
// they pass from cache to cache. So a small problem is cut into parts, each with a thread and a
// copy of the points to itself. This gives their number, which is 1 for a problem that threads
// share.
int count_parts(int64_t n, int threads) {
  if (n > (threads <= kMostParts ? 4 : 2) * kLongestBlock) return 1;
  return static_cast<int>(larger(1, smaller(smaller(threads, kMostParts), n / 32)));
}

// The buffers of all the problems or parts in flight, and the steps that work on them.
class Workspace {
 public:
  Workspace(const StressPlan& plan, Context& context, Blocks blocks, int slots, int workers)
      : plan_(plan),
        blocks_(blocks),
        stride_(padded_stride(plan.m)),
        block_stride_(padded_stride(blocks.longest())),
        centres_(context, slots, plan.m),
        centred_(context, slots, plan.n * stride_),
        columns_(context, slots, blocks.count() * plan.m * block_stride_),
        norms_(context, slots, round_up(plan.n, kLanes)),
        totals_(context, slots, round_up(plan.n, kLanes)),
        pull_(context, slots, with_gradient() ? plan.n * stride_ : 0),
        tiles_(context, workers, blocks.longest() * block_stride_),
        strips_(context, workers, kStrip * strip_stride(weighted())),
        block_stress_(context, slots, blocks.count()) {}

  // All of the team works on one copy of the points.
  void run_shared(int64_t problem, int slot, Team team) const {
    const Points points = prepare(problem, slot, team);
    double* stress = block_stress_[slot];
    std::memset(stress, 0, blocks_.count() * sizeof(double));
    blocks_.for_each_pair(team, [&](BlockPair pair, BlockPair next, int worker) {
      stress[pair.rows.number] += run_pair(problem, points, pair, next, worker);
    });
    plan_.value[problem] = static_cast<float>(
        sum_in_double(blocks_.count(), [&](int64_t block) { return stress[block]; }));
    finish(problem, &points, 1, team);
  }

  // Part p has the slot p. It takes its turn of the diagonal's pairs, and its share of the rows of
  // every other pair.
  void run_in_parts(int64_t problem, int count) const {
    Points parts[kMostParts];
    double stresses[kMostParts] = {};
    const Team team{count};
    team.run(count, [&](int64_t task, int) {
      const int part = static_cast<int>(task);
      const Points points = parts[part] = prepare(problem, part, Team{1});
      double stress = 0;
      for (int64_t j = 0; j < blocks_.count(); ++j) {
        for (int64_t i = 0; i < j + (j % count == part); ++i) {
          BlockPair pair{blocks_[i], blocks_[j]};
          if (i < j) {
            const int64_t first = pair.rows.length * part / count;
            pair.rows = {i, pair.rows.start + first, pair.rows.length * (part + 1) / count - first};
          }
          stress += run_pair(problem, points, pair, pair, part);
        }
      }
      stresses[part] = stress;
    });
    plan_.value[problem] = static_cast<float>(std::accumulate(stresses, stresses + count, 0.0));
    finish(problem, parts, count, team);
  }

 private:
  bool weighted() const { return plan_.weighting == Weighting::given; }
  bool with_gradient() const { return plan_.gradient_mode == Gradient::wanted; }

  Points prepare(int64_t problem, int slot, Team team) const {
    const int64_t n = plan_.n, m = plan_.m;
    const float* z = plan_.z + problem * n * m;
    const Points points{.m = m,
                        .scale = scale_of(z, n * m),
                        .original = z,
                        .centred = {centred_[slot], stride_},
                        .columns = columns_[slot],
                        .block_stride = block_stride_,
                        .norms = norms_[slot],
                        .pull = {pull_[slot], stride_},
                        .totals = totals_[slot],
                        .with_gradient = with_gradient()};
    find_centre(z, n, m, points.scale.factor, centres_[slot]);
    team.run(blocks_.count(),
             [&](int64_t block, int) { prepare_block(points, centres_[slot], blocks_[block]); });
    return points;
  }

  double run_pair(int64_t problem, const Points& points, BlockPair pair, BlockPair next,
                  int worker) const {
    const Matrix delta = shifted(plan_.dissimilarity, problem, 0, 0);
    const Matrix weights = weighted() ? shifted(plan_.weights, problem, 0, 0) : Matrix{};
    const Matrix pairs[] = {delta, transposed(delta), weights, transposed(weights)};
    const auto run = weighted() ? pair_stress<true> : pair_stress<false>;
    return run(points, pairs, pair, next, tiles_[worker], strips_[worker]);
  }

  void finish(int64_t problem, const Points* parts, int count, Team team) const {
    if (!with_gradient()) return;
    team.run(blocks_.count(), [&](int64_t block, int worker) {
      // The parts' copies of the points are equal, and a worker's own is in its cache.
      write_gradient(parts, count, blocks_[block], parts[worker % count].centred,
                     plan_.gradient + problem * plan_.n * plan_.m);
    });
  }

  const StressPlan& plan_;
  Blocks blocks_;
  int64_t stride_, block_stride_;
  Buffers<float> centres_, centred_, columns_, norms_, totals_, pull_, tiles_, strips_;
  Buffers<double> block_stress_;
};

}  // namespace

void wide_stress(const StressPlan& plan, Context& context) {
  const int64_t n = plan.n;
  const Batch batch(plan.batch, 1.5 * n * n * (plan.m + 16), context.threads);
  const int parts = count_parts(n, batch.team_size);
  if (parts > 1) {
    const Blocks blocks(n, round_up(ceil_div(n, kLongestBlock), parts));
    const Workspace workspace(plan, context, blocks, parts, parts);
    for (int64_t problem = 0; !context.sizing() && problem < plan.batch; ++problem) {
      workspace.run_in_parts(problem, parts);
    }
    return;
  }
  const int64_t length = block_length(plan.m, plan.weighting, context.cache_bytes);
  const Workspace workspace(plan, context, Blocks::for_team(n, length, batch.team_size),
                            batch.slots, batch.workers());
  if (context.sizing()) return;
  batch.run(
      [&](int64_t problem, int slot, Team team) { workspace.run_shared(problem, slot, team); });
}

}  // namespace fastmlr::FASTMLR_ISA
