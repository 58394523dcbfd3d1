// Everything that plain CUDA C++ cannot say. The host tests replace this file, and only this one.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace fastmlr::gpu {

template <typename Layout>
__device__ __forceinline__ Layout& shared_memory() {
  extern __shared__ float4 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

__device__ __forceinline__ float from_float16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two numbers rounded to float16, the first in the low bits.
__device__ __forceinline__ uint32_t pack_float16(float first, float second) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

// Starts to copy `count` floats from global to shared memory, followed by zeros up to kFloats.
// Both addresses must be aligned to kFloats.
template <int kFloats>
__device__ __forceinline__ void copy_async(float* to, const float* from, int count) {
  static_assert(kFloats == 1 || kFloats == 4);
  const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const size_t source = __cvta_generic_to_global(from);
  if constexpr (kFloats == 4) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(target), "l"(source), "r"(4 * count)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :
                 : "r"(target), "l"(source), "r"(4 * count)
                 : "memory");
  }
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// A warp reads 16 × 16 float16 from shared memory, whose rows lie `stride` words apart. A lane gets
// two numbers of each 8 × 8 quarter, the left quarters first. For lane 4g + t they are (g, 2t) and
// (g, 2t + 1), or if kTransposed (2t, g) and (2t + 1, g).
template <bool kTransposed>
__device__ __forceinline__ void load_square(uint32_t (&x)[4], const float* corner, int stride) {
  const unsigned lane = threadIdx.x % 32;
  const auto row = static_cast<uint32_t>(__cvta_generic_to_shared(corner)) +
                   4 * (lane % 16 * stride + lane / 16 * 4);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(row)
                 : "memory");
  }
}

// d[i][j] += a[i] b[j] on tensor cores, for float16 a [16, 16] and b [16, 8]. Sums are truncated.
// Lane 4g + t of the warp holds these, each word of a and b with the next along the depth:
//   a: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8)
//   b: (2t, g), (2t + 8, g)
//   d: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
template <int kDown, int kAcross>
__device__ __forceinline__ void mma_float16(float (&d)[kDown][kAcross][4],
                                            const uint32_t (&a)[kDown][4],
                                            const uint32_t (&b)[kAcross][2]) {
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(d[i][j][0]), "+f"(d[i][j][1]), "+f"(d[i][j][2]), "+f"(d[i][j][3])
          : "r"(a[i][0]), "r"(a[i][1]), "r"(a[i][2]), "r"(a[i][3]), "r"(b[j][0]), "r"(b[j][1]));
    }
  }
}

}  // namespace fastmlr::gpu
