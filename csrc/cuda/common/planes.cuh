// Products on float16 tensor cores, of operands that were split beforehand.
//
// A number is a power of two times high + low, two float16 that hold 22 bits together. Three such
// products do the work of three TF32 ones at twice the rate. Unless `precise` there is no low
// plane, and one product. Planes travel as words: floats whose bits are those of two float16.
#pragma once

#include "cuda/common/product.cuh"

namespace fastmlr::gpu {

// What takes numbers up to `largest` just inside float16's range, and what takes them back.
struct Stretch {
  explicit FASTMLR_DEVICE Stretch(float largest) {
    const uint32_t exponent = __float_as_uint(fmaxf(largest, 0x1p-112f)) >> 23;
    up = __uint_as_float((127 + 141 - exponent) << 23);
    down = __uint_as_float((exponent - 14) << 23);
  }

  float up, down;
};

// Stores two stretched numbers at `word`, and their low parts `low_offset` words further on.
FASTMLR_DEVICE void store_planes(float* word, int low_offset, float first, float second,
                                 bool precise) {
  if (precise) {
    float first_low, second_low;
    split(first, first, first_low);
    split(second, second, second_low);
    word[low_offset] = __uint_as_float(pack_float16(first_low, second_low));
  }
  *word = __uint_as_float(pack_float16(first, second));
}

// An operand in shared memory, from the corner of a warp's share on.
struct Planes {
  const float* corner;
  int stride, low_offset;
};

// A warp's share of A Bᵀ, or of A B if kOver is rows, over a depth of 16 kSteps. That is short,
// because tensor cores truncate their sums.
template <int kSize, Over kOver, bool kPrecise, int kSteps>
FASTMLR_DEVICE Patch<kSize> plane_product(const Planes& a, const Planes& b) {
  constexpr int kDown = kSize / 32, kAcross = kSize / 16, kPlanes = kPrecise ? 2 : 1;
  constexpr bool kTurned = kOver == Over::rows;
  float part[kDown][kAcross][4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    uint32_t left[kPlanes][kDown][4], right[kPlanes][kAcross][2];
#pragma unroll
    for (int e = 0; e < kPlanes * kDown; ++e) {
      const int plane = e / kDown, i = e % kDown;
      const int along = 16 * i, depth = 16 * step;
      load_square<false>(left[plane][i],
                         a.corner + plane * a.low_offset + along * a.stride + depth / 2, a.stride);
      const int at = kTurned ? depth * b.stride + along / 2 : along * b.stride + depth / 2;
      uint32_t quarters[4];
      load_square<kTurned>(quarters, b.corner + plane * b.low_offset + at, b.stride);
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        right[plane][2 * i + (kTurned ? q / 2 : q % 2)][kTurned ? q % 2 : q / 2] = quarters[q];
      }
    }
    if constexpr (kPrecise) {
      mma_float16(part, left[1], right[0]);
      mma_float16(part, left[0], right[1]);
    }
    mma_float16(part, left[0], right[0]);
  }
  Patch<kSize> patch;
  patch.each([&](int r, int c) { patch.at[r][c] = part[r / 2][c / 2][r % 2 * 2 + c % 2]; });
  return patch;
}

}  // namespace fastmlr::gpu
