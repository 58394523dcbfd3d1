// The leaky ReLU on a tile, and the sign bits that its backward pass needs.
#pragma once

#include "cpu/common/tile.h"
#include "cpu/ops/propagate/plan.h"

namespace fastmlr::FASTMLR_ISA {

// The sign word of [problem, row, column]. Those of the following rows come next.
template <typename Plan>
auto* signs_at(const Plan& plan, int64_t problem, int64_t row, int64_t column) {
  return plan.signs + (problem * ceil_div(plan.d, 32) + column / 32) * plan.n + row;
}

inline void activate(Tile tile, int64_t rows, int64_t columns, float slope, SignWord* signs,
                     int64_t n) {
  for (int64_t first = 0; first < columns; first += 32, signs += n) {
    const int64_t count = smaller(32, columns - first);
    for (int64_t row = 0; row < rows; ++row) {
      SignWord word = 0;
      for (int64_t c = 0; c < count; c += kLanes) {
        float* at = tile.row(row) + first + c;
        const Vec x = load(at);
        word |= to_bits(x > 0) << c;
        store(at, x > 0 ? x : slope * x);
      }
      signs[row] = word;
    }
  }
}

inline void apply_signs(Tile tile, int64_t rows, int64_t columns, float slope,
                        const SignWord* signs, int64_t n) {
  for (int64_t first = 0; first < columns; first += 32, signs += n) {
    const int64_t count = smaller(32, columns - first);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t c = 0; c < count; c += kLanes) {
        float* at = tile.row(row) + first + c;
        store(at, scale_unset(signs[row] >> c, load(at), slope));
      }
    }
  }
}

}  // namespace fastmlr::FASTMLR_ISA
