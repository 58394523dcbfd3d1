// Stress of points with a few coordinates, by direct differences. Reading Δ is most of its time.
#pragma once

#include "cuda/ops/smacof_stress/stress_pairs.cuh"

namespace fastmlr::gpu {

constexpr int kNarrow = 4;          // the most coordinates
constexpr int kNarrowResident = 4;  // blocks on one multiprocessor
static_assert(kSmall * kNarrow == kThreads, "a thread for each coordinate of a tile's points");

struct NarrowShared {
  Tile<kSmall> pairs[4];
  float own[kSmall][kNarrow], others[kSmall][kNarrow];
  RowSums<kSmall> gradients[kNarrow];
  BlockSum block_sum;
};

static __global__ void __launch_bounds__(kThreads, kNarrowResident)
    stress_narrow(const __grid_constant__ StressPlan plan) {
  using P = Patch<kSmall>;
  auto& shared = shared_memory<NarrowShared>();
  const Stress& job = plan.job;
  const auto strip = Strip<kSmall>::of_block(plan);
  const int point = thread_number() / kNarrow, axis = thread_number() % kNarrow;
  const auto load_points = [&](float (&points)[kSmall][kNarrow], int64_t first) {
    const int64_t at = strip.problem * job.z.batch_stride + (first + point) * job.z.row_stride +
                       axis * job.z.column_stride;
    const bool inside = first + point < job.n && axis < job.m;
    with_reader(job.z, [&](auto read) { points[point][axis] = inside ? read(at) : 0; });
  };
  const auto gap = [&](int r, int c, int k) {
    return shared.others[P::column(c)][k] - shared.own[P::row(r)][k];
  };

  load_points(shared.own, strip.i);
  double stress = 0;
  float gradient[P::kRows][kNarrow] = {};
  const Range others = strip.others();
  for (int64_t j = others.begin * kSmall; j < others.end * kSmall; j += kSmall) {
    strip.load_pairs(shared.pairs, j);
    load_points(shared.others, j);
    finish_loads();

    P patch;
    P::each([&](int r, int c) {
#pragma unroll
      for (int k = 0; k < kNarrow; ++k) patch.at[r][c] += gap(r, c, k) * gap(r, c, k);
    });
    stress += strip.pair_terms(shared.pairs, strip.real_pairs(j), patch);
    if (job.gradient) {
      P::each([&](int r, int c) {
#pragma unroll
        for (int k = 0; k < kNarrow; ++k) gradient[r][k] += patch.at[r][c] * gap(r, c, k);
      });
    }
    __syncthreads();  // before the next tile overwrites this one
  }

  if (job.gradient) {
#pragma unroll
    for (int e = 0; e < P::kRows * kNarrow; ++e) {
      shared.gradients[e % kNarrow].put(e / kNarrow, gradient[e / kNarrow][e % kNarrow]);
    }
  }
  strip.write_term(shared.block_sum(stress));  // its barrier also completes the row sums
  if (job.gradient && strip.i + point < job.n) {
    strip.partial()[(strip.i + point) * kNarrow + axis] = shared.gradients[axis][point];
  }
}

}  // namespace fastmlr::gpu
