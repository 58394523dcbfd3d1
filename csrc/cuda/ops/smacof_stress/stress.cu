// SMACOF stress and its gradient: centre the points if they are wide, pass once over the pairs,
// and add up the blocks' parts in a fixed order.
#include "cuda/common/launch.cuh"
#include "cuda/ops/smacof_stress/stress_narrow.cuh"
#include "cuda/ops/smacof_stress/stress_pulls.cuh"
#include "cuda/ops/smacof_stress/stress_wide.cuh"

namespace fastmlr::gpu {
namespace {

constexpr int kCentreRows = 8;  // points that one block centres
constexpr int kSamples = 16;    // any centre amid the points will do: the mean of this many
constexpr int64_t kPartialBytes = 32 << 20;  // for the partial gradients after the first

struct CentreShared {
  BlockSum norms[kCentreRows];
};

// One coordinate of a centre. For a half type, it is a point's own where the points lie close to
// that, and otherwise 0. Either way, nearly every centred coordinate still fits one plane exactly.
template <typename Point>
FASTMLR_DEVICE float centre_of(const Stress& job, Point point) {
  const float first = point(0);
  float sum = 0, widest = 0;
#pragma unroll
  for (int k = 1; k < kSamples; ++k) {
    const float gap = point(job.n * k / kSamples) - first;
    sum += gap;
    widest = fmaxf(widest, fabsf(gap));
  }
  if (job.z.dtype == Dtype::float32) return first + sum / kSamples;
  return 2 * widest < fabsf(first) ? first : 0;
}

// Centres a few points and splits them into planes. Every block finds the same centre for itself,
// which saves a launch.
__global__ void __launch_bounds__(kThreads) stress_centre(const __grid_constant__ StressPlan plan) {
  const Stress& job = plan.job;
  Coordinates block{blockIdx.x};
  const int64_t i = kCentreRows * block.take(ceil_div(job.n, kCentreRows)), problem = block.rest;
  const int rows = count_before(job.n, i, kCentreRows);

  double norms[kCentreRows] = {};
  for (int64_t column = thread_number(); column < plan.stride; column += kThreads) {
    float points[kCentreRows] = {}, centre = 0;
    if (column < job.m) {
      with_reader(job.z, [&](auto read) {
        const int64_t start = problem * job.z.batch_stride + column * job.z.column_stride;
        const auto point = [&](int64_t row) { return read(start + row * job.z.row_stride); };
#pragma unroll
        for (int r = 0; r < kCentreRows; ++r) points[r] = point(smaller(i + r, job.n - 1));
        centre = centre_of(job, point);
      });
    }
#pragma unroll
    for (int r = 0; r < kCentreRows; ++r) {
      if (r >= rows) continue;
      const int64_t at = (problem * job.n + i + r) * plan.stride + column;
      float centred = points[r] - centre, dropped;
      if (!plan.precise) split(centred, centred, dropped);
      plan.original[at] = points[r];
      plan.centred[at] = centred;
      norms[r] += centred * centred;
    }
  }
  auto& sums = shared_memory<CentreShared>().norms;
#pragma unroll
  for (int r = 0; r < kCentreRows; ++r) sums[r].put(norms[r]);
  __syncthreads();
  for (int row = warp_number(); row < rows; row += kWarps) {
    const int64_t point = problem * job.n + i + row;
    const float norm = static_cast<float>(sums[row].total());
    const Stretch stretch(sqrtf(norm));
    if (lane_number() == 0) {
      plan.norms[point] = norm;
      plan.factors[point] = stretch.down;
    }
    const int64_t pairs = plan.precise ? plan.words / 2 : plan.words;
    for (int64_t pair = lane_number(); pair < pairs; pair += 32) {
      const float2 x =
          2 * pair < plan.stride
              ? reinterpret_cast<const float2*>(plan.centred + point * plan.stride)[pair]
              : float2{};
      const int64_t word = plan.precise ? pair + pair / kLowOffset * kLowOffset : pair;
      store_planes(plan.planes + point * plan.words + word, kLowOffset, x.x * stretch.up,
                   x.y * stretch.up, plan.precise);
    }
  }
}

// The first blocks add up one value each. In the others, a thread adds up four gradient entries.
__global__ void __launch_bounds__(kThreads) stress_finish(const __grid_constant__ StressPlan plan) {
  const Stress& job = plan.job;
  if (blockIdx.x < job.batch) {
    const int64_t count = plan.tiles * plan.splits;
    return write_sum(job.value + blockIdx.x, 0, plan.terms + blockIdx.x * count, count,
                     shared_memory<BlockSum>());
  }
  const int64_t size = job.batch * job.n * plan.stride;
  const int64_t at = 4 * ((blockIdx.x - job.batch) * kThreads + thread_number());
  if (at >= size) return;
  float sums[4] = {};
#pragma unroll 4
  for (int64_t split = 0; split < plan.splits; ++split) {
    add_four(sums, *reinterpret_cast<const float4*>(plan.partials + split * size + at));
  }
  const int64_t row = at / plan.stride, column = at % plan.stride;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (column + k < job.m) job.gradient[row * job.m + column + k] = sums[k];
  }
}

}  // namespace

void stress(const Stress& job, Context& context) {
  const bool wide = job.m > kNarrow;
  const int64_t large_tiles = ceil_div(job.n, kLarge);
  const bool large =
      wide && job.n > kSmall && job.batch * large_tiles * large_tiles >= context.processors;
  const int64_t tile = large ? kLarge : kSmall;

  StressPlan plan{};
  plan.job = job;
  const bool halves = job.z.dtype != Dtype::float32;
  plan.precise = !context.allow_tf32 && !halves;
  plan.near_share = halves ? 1.0f / 256 : 1.0f / 16;  // their products are exact
  plan.words = kDepth * ceil_div(job.m, plan.precise ? kDepth : 2 * kDepth);
  plan.stride = aligned_stride(job.m);
  plan.tiles = ceil_div(job.n, tile);
  const int64_t strips = job.batch * plan.tiles, floats = job.batch * job.n * plan.stride;
  const int64_t resident = (wide ? kResident : kNarrowResident) * context.processors;
  // The same with or without a gradient, so that the value has the same bits.
  plan.splits = best_split(strips, plan.tiles, 1, resident, 1 + kPartialBytes / (4 * floats));
  // Multiprocessors that would still be idle repeat the distances, and share the second product.
  const int64_t idle_share = ceil_div(context.processors, strips * plan.splits);
  plan.parts = job.gradient ? smaller(idle_share, ceil_div(job.m, tile)) : 1;

  plan.original = reserve<float>(context, wide ? floats : 0);
  plan.centred = reserve<float>(context, wide ? floats : 0);
  plan.planes = reserve<float>(context, wide ? job.batch * job.n * plan.words : 0);
  plan.norms = reserve<float>(context, wide ? job.batch * job.n : 0);
  plan.factors = reserve<float>(context, wide ? job.batch * job.n : 0);
  plan.partials = reserve<float>(context, job.gradient ? plan.splits * floats : 0);
  plan.terms = reserve<double>(context, strips * plan.splits);
  if (!context.workspace) return;

  const int64_t blocks = strips * plan.splits * plan.parts;
  if (wide) {
    const int64_t groups = job.batch * ceil_div(job.n, kCentreRows);
    launch<CentreShared>("stress_centre", stress_centre, groups, plan, context);
  }
  if (large) {
    launch<WideShared<kLarge>>("stress_wide", stress_wide<kLarge>, blocks, plan, context);
  } else if (wide) {
    launch<WideShared<kSmall>>("stress_wide", stress_wide<kSmall>, blocks, plan, context);
  } else {
    launch<NarrowShared>("stress_narrow", stress_narrow, blocks, plan, context);
  }
  const int64_t gradient_blocks = job.gradient ? ceil_div(floats, 4 * kThreads) : 0;
  launch<BlockSum>("stress_finish", stress_finish, job.batch + gradient_blocks, plan, context);
}

void pulls(const Pulls& job, Context& context) {
  if (!context.workspace) return static_cast<void>(reserve<char>(context, 1));  // so that it is set
  launch<PullsShared>("stress_pulls", stress_pulls, job.stress.batch * job.rows, job, context);
}

}  // namespace fastmlr::gpu
