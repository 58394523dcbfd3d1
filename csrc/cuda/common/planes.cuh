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

// x = high + low, where `high` is x rounded to float16's 11 bits. Multiplying by 2¹³ + 1 does that
// rounding at the full float32 rate, and keeps a NaN.
FASTMLR_DEVICE void split(float x, float& high, float& low) {
  high = __fmaf_rn(x, -8192.0f, __fmul_rn(x, 8193.0f));
  low = x - high;
}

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

// A warp's share of a product that sums over kOver of B and kLeftOver of A, for a depth of
// 16 kSteps. That is short, because tensor cores truncate their sums.
template <int kSize, Over kOver, bool kPrecise, int kSteps, Over kLeftOver = Over::columns>
FASTMLR_DEVICE Patch<kSize> plane_product(const Planes& a, const Planes& b) {
  constexpr int kDown = kSize / 32, kAcross = kSize / 16, kPlanes = kPrecise ? 2 : 1;
  constexpr bool kTurned = kOver == Over::rows, kLeftTurned = kLeftOver == Over::rows;
  float part[kDown][kAcross][4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    uint32_t left[kPlanes][kDown][4], right[kPlanes][kAcross][2];
#pragma unroll
    for (int e = 0; e < kPlanes * kDown; ++e) {
      const int plane = e / kDown, i = e % kDown;
      const int along = 16 * i, depth = 16 * step;
      const auto corner = [&](const Planes& x, bool turned) {
        const int at = turned ? depth * x.stride + along / 2 : along * x.stride + depth / 2;
        return x.corner + plane * x.low_offset + at;
      };
      uint32_t own[4], quarters[4];
      load_square<kLeftTurned>(own, corner(a, kLeftTurned), a.stride);
      load_square<kTurned>(quarters, corner(b, kTurned), b.stride);
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        left[plane][i][kLeftTurned ? q % 2 * 2 + q / 2 : q] = own[q];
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
