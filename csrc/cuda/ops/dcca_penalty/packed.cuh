// A matrix as float16 planes with a factor for each small tile, and products of two of them.
#pragma once

#include "cuda/common/planes.cuh"

namespace fastmlr::gpu {

static_assert(kDepth == kSmall, "a warp's step must lie within one tile of each operand");

struct Packed {
  float* planes;   // [1, or 2 if precise][rows][words]; a row is padded with zeros
  float* factors;  // [tiles down][across]
  int64_t rows, words, across;
  bool precise;

  FASTMLR_DEVICE Panel plane(int number) const {
    return {planes + number * rows * words, rows, words, words};
  }

  // Stores stretched numbers at an even column and the next. If `mirrored`, also in the transpose.
  FASTMLR_DEVICE void store(int64_t row, int64_t column, float first, float second,
                            bool mirrored = false) const {
    if (row >= rows || column >= 2 * words) return;
    float parts[2] = {};
    store_planes(parts, 1, first, second, precise);
#pragma unroll
    for (int number = 0; number < 2; ++number) {
      if (number == 1 && !precise) break;
      float* const start = planes + number * rows * words;
      start[row * words + column / 2] = parts[number];
      auto* const mirror = reinterpret_cast<uint16_t*>(start);
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        if (!mirrored || column + k >= rows) continue;
        const uint32_t bits = __float_as_uint(parts[number]) >> 16 * k;
        mirror[(column + k) * 2 * words + row] = static_cast<uint16_t>(bits);
      }
    }
  }
};

// The tile at (i, j) of A Bᵀ or Aᵀ B, from the steps `begin` to `end` of the sum.
template <Over kOver, int kSize>
FASTMLR_DEVICE Patch<kSize> product(Pipeline<kSize>& pipeline, const Packed& a, int64_t i,
                                    const Packed& b, int64_t j, int64_t begin, int64_t end) {
  using P = Patch<kSize>;
  using Stage = Operand<kSize, kOver>;
  constexpr bool kTurned = kOver == Over::rows;
  constexpr int kRows = kTurned ? kDepth : kSize, kWords = (kTurned ? kSize : kDepth) / 2;
  const auto load = [&](Stage stage, const Packed& x, int64_t start, int step) {
    const int64_t depth = (begin + step) * kDepth;
    const int64_t row = kTurned ? depth : start, word = (kTurned ? start : depth) / 2;
    copy_tile<kRows, kWords, Stage::kStride>(stage.data, x.plane(0), row, word);
    if (x.precise) {
      copy_tile<kRows, kWords, Stage::kStride>(stage.data + kWords, x.plane(1), row, word);
    }
  };
  // A warp whose share lies outside the matrix multiplies zeros, so any factor will do.
  const auto first_factor = [&](const Packed& x, int64_t start) {
    if (kTurned) return x.factors + begin * x.across + smaller(start / kSmall, x.across - 1);
    return x.factors + smaller(start, x.rows - 1) / kSmall * x.across + begin;
  };
  const auto share = [](Stage stage, int start) {
    return Planes{stage.data + (kTurned ? start / 2 : start * Stage::kStride), Stage::kStride,
                  kWords};
  };
  const float *a_factor = first_factor(a, i + P::top()), *b_factor = first_factor(b, j + P::left());
  P sum;
  pipeline.template run<kOver>(
      static_cast<int>(end - begin),
      [&](int step, Stage first, Stage second) {
        load(first, a, i, step);
        load(second, b, j, step);
      },
      [&](int, Stage first, Stage second) {
        const float factor = *a_factor * *b_factor;
        a_factor += kTurned ? a.across : 1;
        b_factor += kTurned ? b.across : 1;
        const Planes left = share(first, P::top()), right = share(second, P::left());
        const auto add = [&](const P& part) {
          P::each([&](int r, int c) { sum.at[r][c] += part.at[r][c] * factor; });
        };
        if (a.precise) {
          add(plane_product<kSize, kOver, true, kDepth / 16, kOver>(left, right));
        } else {
          add(plane_product<kSize, kOver, false, kDepth / 16, kOver>(left, right));
        }
      });
  return sum;
}

}  // namespace fastmlr::gpu
