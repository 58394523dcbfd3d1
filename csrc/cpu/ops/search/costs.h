// What a search ranks: a distance or a negated score, measured from the original rows and rounded
// to float32's 24 bits. Every screen ends here, which is why they all give the same results.
#pragma once

#include "cpu/common/rows.h"
#include "cpu/common/select.h"
#include "cpu/ops/search/plan.h"

namespace fastmlr::FASTMLR_ISA {

inline double euclidean_distance(const float* query, const float* row, int64_t d) {
  const float square = squared_distance(query, row, d);
  if (square > 0x1p-80f && square < INFINITY) return std::sqrt(square);
  return std::sqrt(sum_in_double(d, [=](int64_t c) {  // where no square overflows or vanishes
    const double gap = double{query[c]} - row[c];
    return gap * gap;
  }));
}

// A scale is 1 / ‖row‖.
inline double cosine_distance(const float* query, double query_scale, const float* row,
                              double row_scale, int64_t d) {
  if (query_scale == 0 || row_scale == 0) return 1 + 0 * precise_dot(query, row, d);  // or NaN
  const double ratio = row_scale / query_scale;  // exactly 1 for equal rows
  const double square = sum_in_double(d, [=](int64_t c) {
    const double gap = query[c] - ratio * row[c];
    return gap * gap;
  });
  return square * query_scale * query_scale / 2;
}

// These keys order as those of select.h do. An index has only 31 bits, which leaves the cost one
// more bit of exponent: products of floats that a float cannot hold still rank in order.
namespace wide_key {

constexpr int kDroppedBits = 52 - 23;
constexpr int64_t kSmallest = int64_t{1023 - 256} << 23, kZero = int64_t{1} << 32;

FASTMLR_INLINE Key make(double cost, int64_t index) {
  const int64_t bits = __builtin_bit_cast(int64_t, cost == cost ? std::abs(cost) : 0.0);
  const int64_t to_nearest_even = (1 << (kDroppedBits - 1)) - 1 + (bits >> kDroppedBits & 1);
  const int64_t size = larger(0, ((bits + to_nearest_even) >> kDroppedBits) - kSmallest);
  const int64_t capped = smaller(size, kZero - 2) + std::isinf(cost);
  const int64_t rank = cost == cost ? kZero + (cost < 0 ? -capped : capped) : 0;
  return static_cast<Key>(rank) << 31 | static_cast<Key>(index);
}

FASTMLR_INLINE double cost(Key key) {
  const int64_t rank = static_cast<int64_t>(key >> 31) - kZero;
  const double size = __builtin_bit_cast(double, (std::abs(rank) + kSmallest) << kDroppedBits);
  return rank == -kZero ? NAN : rank == 0 ? 0 : rank < 0 ? -size : size;
}

FASTMLR_INLINE int32_t index(Key key) { return static_cast<int32_t>(key & INT32_MAX); }

}  // namespace wide_key
}  // namespace fastmlr::FASTMLR_ISA
