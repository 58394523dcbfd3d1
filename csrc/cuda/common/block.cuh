// What every kernel shares: the size of a block, its place in the grid, and fixed-order sums.
#pragma once

#include "cuda/common/ptx.cuh"

#define FASTMLR_DEVICE __device__ __forceinline__
#define FASTMLR_ANYWHERE __host__ __device__ __forceinline__

namespace fastmlr::gpu {

constexpr int kThreads = 128, kWarps = kThreads / 32;
constexpr unsigned kAllLanes = 0xffffffff;

FASTMLR_ANYWHERE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
FASTMLR_ANYWHERE constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }
FASTMLR_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many of the `most` positions from `start` on lie before `end`.
FASTMLR_DEVICE int count_before(int64_t end, int64_t start, int most) {
  return static_cast<int>(larger(0, smaller(end - start, most)));
}

FASTMLR_DEVICE int thread_number() { return static_cast<int>(threadIdx.x % kThreads); }
FASTMLR_DEVICE int lane_number() { return thread_number() % 32; }
FASTMLR_DEVICE int warp_number() { return thread_number() / 32; }

// Grids have one axis, since the other two end at 65,535. This splits a block's number into
// coordinates, the fastest first.
struct Coordinates {
  unsigned rest;

  FASTMLR_DEVICE int64_t take(int64_t count) {
    const unsigned coordinate = rest % static_cast<unsigned>(count);
    rest /= static_cast<unsigned>(count);
    return coordinate;
  }
};

// Part `part` of `count` things cut into `parts` nearly equal runs.
struct Range {
  FASTMLR_DEVICE Range(int64_t count, int64_t part, int64_t parts)
      : begin(count * part / parts), end(count * (part + 1) / parts) {}

  int64_t begin, end;
};

FASTMLR_DEVICE void add_four(float (&sums)[4], float4 terms) {
  sums[0] += terms.x;
  sums[1] += terms.y;
  sums[2] += terms.z;
  sums[3] += terms.w;
}

// The sum over each run of kLanes lanes, in all of them.
template <int kLanes, typename T>
FASTMLR_DEVICE T sum_lanes(T value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// Shared memory for one sum over the block.
struct BlockSum {
  double warps[kWarps];

  // Every thread puts in its share. The total can be read after a barrier.
  FASTMLR_DEVICE void put(double share) {
    share = sum_lanes<32>(share);
    if (lane_number() == 0) warps[warp_number()] = share;
  }

  FASTMLR_DEVICE double total() const { return (warps[0] + warps[1]) + (warps[2] + warps[3]); }

  FASTMLR_DEVICE double operator()(double share) {
    put(share);
    __syncthreads();
    return total();
  }
};

// Shared memory for the largest of the block's sizes, which can be read after a barrier.
struct BlockLargest {
  float warps[kWarps];

  FASTMLR_DEVICE void put(float size) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      size = fmaxf(size, __shfl_xor_sync(kAllLanes, size, step));
    }
    if (lane_number() == 0) warps[warp_number()] = size;
  }

  FASTMLR_DEVICE float get() const {
    return fmaxf(fmaxf(warps[0], warps[1]), fmaxf(warps[2], warps[3]));
  }
};

// *result = start + Σ terms, by the whole block.
FASTMLR_DEVICE void write_sum(float* result, double start, const double* terms, int64_t count,
                              BlockSum& block_sum) {
  double sum = 0;
#pragma unroll 4
  for (int64_t term = thread_number(); term < count; term += kThreads) sum += terms[term];
  sum = block_sum(sum);
  if (thread_number() == 0) *result = static_cast<float>(start + sum);
}

}  // namespace fastmlr::gpu
