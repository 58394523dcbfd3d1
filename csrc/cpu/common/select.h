// Choosing and sorting the lowest of some costs, each with an index.
#pragma once

#include "cpu/common/schedule.h"

namespace fastmlr::FASTMLR_ISA {

// A cost above an index. Keys are distinct and order as the results must: NaN first, then by
// cost, then by index.
using Key = uint64_t;

FASTMLR_INLINE Key make_key(float cost, int64_t index) {
  const auto bits = __builtin_bit_cast(uint32_t, cost + 0.0f);  // the sum turns -0 into 0
  const uint32_t rank = bits ^ (-(bits >> 31) | 0x80000000u);
  return Key{cost == cost ? rank : 0u} << 32 | static_cast<uint32_t>(index);
}

FASTMLR_INLINE float cost_of(Key key) {
  const auto rank = static_cast<uint32_t>(key >> 32);
  return __builtin_bit_cast(float, rank ^ (((rank >> 31) - 1) | 0x80000000u));
}

FASTMLR_INLINE int64_t index_of(Key key) { return static_cast<uint32_t>(key); }

// Moves the k lowest keys to the front, the highest of them to keys[k - 1].
void keep_lowest(Key* keys, int64_t count, int64_t k);
// Quicker, where k to `most` lowest keys may stay. Returns their count, and sets `bound` to a key
// that none of them is above.
int64_t keep_about_lowest(Key* keys, int64_t count, int64_t k, int64_t most, Key& bound);
void sort_keys(Key* keys, int64_t count);

}  // namespace fastmlr::FASTMLR_ISA
