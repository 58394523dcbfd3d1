// SMACOF stress and its gradient in one pass over the upper triangle of block pairs. A pair of
// blocks costs three products: Z Zᵀ, C Z and Cᵀ Z (factors.h defines C).
#include <numeric>

#include "cpu/common/gram.h"
#include "cpu/ops/smacof_stress/factors.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int kMostParts = 4;

// The points with their copies for the products.
struct PackedPoints : Points {
  Tile centred;    // [n, m]
  float* columns;  // each block transposed, [blocks, m, block_stride]
  int64_t block_stride;

  Tile transposed_block(Block block) const {
    return {columns + block.number * m * block_stride, block_stride};
  }
};

// Lists what the next pair will read and this one has not.
void list_next(const PackedPoints& points, BlockPair pair, BlockPair next, Prefetcher& prefetcher) {
  const bool new_rows = next.rows.number != pair.rows.number;
  const bool new_columns = next.columns.number != pair.columns.number;
  if (!new_rows && !new_columns) return;
  // On the diagonal, a block of Δᵀ is the same memory as that of Δ.
  for (int which = 0; which < points.pair_count; which += next.diagonal() ? 2 : 1) {
    prefetcher.add(shifted(points.pairs[which], 0, next.rows.start, next.columns.start),
                   next.rows.length, next.columns.length);
  }
  const auto list_points = [&](Block block) {
    prefetcher.add(points.centred.from(block.start, 0), block.length, points.m);
    if (points.with_gradient)
      prefetcher.add(points.pull.from(block.start, 0), block.length, points.m);
  };
  if (new_rows) list_points(next.rows);
  if (new_columns)
    prefetcher.add(points.transposed_block(next.columns), points.m, next.columns.length);
  if (new_columns && points.with_gradient) list_points(next.columns);
}

// Adds the pair's products to `pull`, and returns its part of the stress.
double pair_stress(const PackedPoints& points, BlockPair pair, BlockPair next, Tile factors,
                   float* strip) {
  const int64_t m = points.m;
  const Block rows = pair.rows, columns = pair.columns;
  const int64_t products = points.with_gradient ? 3 : 1;
  Prefetcher prefetcher(products * rows.length * columns.length * m / (pair.diagonal() ? 2 : 1));
  list_next(points, pair, next, prefetcher);

  const Tile left = points.centred.from(rows.start, 0),
             right = points.centred.from(columns.start, 0);
  const Tile others = points.transposed_block(columns);
  if (pair.diagonal()) {
    multiply_upper(left, others, rows.length, m, factors, Into::overwrite, &prefetcher);
  } else {
    multiply(left, others, rows.length, columns.length, m, factors, Into::overwrite, &prefetcher);
  }
  const double stress = find_factors(points, pair, factors, strip);
  if (!points.with_gradient) return stress;
  if (pair.diagonal()) mirror_upper(factors, rows.length);
  multiply(factors, right, rows.length, m, columns.length, points.pull.from(rows.start, 0),
           Into::add, &prefetcher);
  if (!pair.diagonal()) {
    multiply(transposed(factors), left, columns.length, m, rows.length,
             points.pull.from(columns.start, 0), Into::add, &prefetcher);
  }
  return stress;
}

void prepare_block(const PackedPoints& points, const float* centre, Block block) {
  const int64_t m = points.m, start = block.start;
  for (int64_t i = start; i < start + block.length; ++i) {
    float* centred = points.centred.row(i);
    centre_point(points, centre, i, 0, m, centred);
    points.norms[i] = dot(centred, centred, round_up(m, kLanes));
  }
  pack(transposed(points.centred.from(start, 0)), m, block.length, points.transposed_block(block));
  if (points.with_gradient) {
    std::memset(points.pull.row(start), 0, block.length * points.pull.stride * sizeof(float));
  }
}

// Adds up the gradients of `count` parts. C has the scale's inverse and the points have the scale,
// so the result is in the caller's units.
void write_gradient(const PackedPoints* parts, int count, Block block, const Tile centred,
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
        strips_(context, workers, kStripFloats),
        block_stress_(context, slots, blocks.count()) {}

  // All of the team works on one copy of the points.
  void run_shared(int64_t problem, int slot, Team team) const {
    const PackedPoints points = prepare(problem, slot, team);
    double* stress = block_stress_[slot];
    std::memset(stress, 0, blocks_.count() * sizeof(double));
    blocks_.for_each_pair(team, [&](BlockPair pair, BlockPair next, int worker) {
      stress[pair.rows.number] += run_pair(points, pair, next, worker);
    });
    plan_.value[problem] = static_cast<float>(
        sum_in_double(blocks_.count(), [&](int64_t block) { return stress[block]; }));
    finish(problem, &points, 1, team);
  }

  // Part p has the slot p. It takes its turn of the diagonal's pairs, and its share of the rows of
  // every other pair.
  void run_in_parts(int64_t problem, int count) const {
    PackedPoints parts[kMostParts];
    double stresses[kMostParts] = {};
    const Team team{count};
    team.run(count, [&](int64_t task, int) {
      const int part = static_cast<int>(task);
      const PackedPoints points = parts[part] = prepare(problem, part, Team{1});
      double stress = 0;
      for (int64_t j = 0; j < blocks_.count(); ++j) {
        for (int64_t i = 0; i < j + (j % count == part); ++i) {
          BlockPair pair{blocks_[i], blocks_[j]};
          if (i < j) {
            const int64_t first = pair.rows.length * part / count;
            pair.rows = {i, pair.rows.start + first, pair.rows.length * (part + 1) / count - first};
          }
          stress += run_pair(points, pair, pair, part);
        }
      }
      stresses[part] = stress;
    });
    plan_.value[problem] = static_cast<float>(std::accumulate(stresses, stresses + count, 0.0));
    finish(problem, parts, count, team);
  }

 private:
  bool with_gradient() const { return plan_.gradient_mode == Gradient::wanted; }

  PackedPoints prepare(int64_t problem, int slot, Team team) const {
    const PackedPoints points{points_of(plan_, problem, centres_[slot], norms_[slot], totals_[slot],
                                        {pull_[slot], stride_}),
                              {centred_[slot], stride_},
                              columns_[slot],
                              block_stride_};
    team.run(blocks_.count(),
             [&](int64_t block, int) { prepare_block(points, centres_[slot], blocks_[block]); });
    return points;
  }

  double run_pair(const PackedPoints& points, BlockPair pair, BlockPair next, int worker) const {
    return pair_stress(points, pair, next, {tiles_[worker], block_stride_}, strips_[worker]);
  }

  void finish(int64_t problem, const PackedPoints* parts, int count, Team team) const {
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

void tiled_stress(const StressPlan& plan, Context& context) {
  const int64_t n = plan.n;
  if (ShortGram::suits(n, plan.m, context.threads)) return few_long_rows_stress(plan, context);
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
