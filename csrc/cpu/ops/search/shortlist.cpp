#include "cpu/ops/search/shortlist.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

FASTMLR_INLINE Mask load_integers(const int32_t* from) {
  return (Mask)load(reinterpret_cast<const Word*>(from));
}

// Turns the bits of floats into integers of the same order, and back.
template <typename Bits>
FASTMLR_INLINE Bits in_order(Bits bits) {
  return bits ^ (bits >> 31 & INT32_MAX);
}

template <int width = kLanes / 2, typename Combine>
FASTMLR_INLINE int32_t reduce(Mask v, Combine combine) {
  v = combine(v, (Mask)interleave<width, true>((Vec)v, (Vec)v, Lanes{}));
  if constexpr (width == 1) {
    return v[0];
  } else {
    return reduce<width / 2>(v, combine);
  }
}

constexpr auto least = [](Mask a, Mask b) { return a < b ? a : b; };
constexpr auto greatest = [](Mask a, Mask b) { return a > b ? a : b; };

}  // namespace

void Shortlist::drop_above(float bound) {
  Shortlist kept{lows, highs, indices, 0};
  for (int64_t at = 0, end = count; at < end; at += kLanes) {
    const Vec low = load(kept.lows + at);
    kept.append(low, load(kept.highs + at), load_integers(kept.indices + at),
                ~bits_above(low, splat(bound)) & first_lanes(end - at));
  }
  count = kept.count;
}

int64_t Shortlist::between(float floor, float ceiling, int32_t* chosen) const {
  int64_t found = 0;
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec low = load(lows + at);
    const uint32_t bits = (floor == floor ? bits_above(low, splat(floor)) : kAllLanes) &
                          ~bits_above(low, splat(ceiling)) & first_lanes(count - at);
    store_chosen(chosen + found, (Vec)load_integers(indices + at), bits);
    found += __builtin_popcount(bits);
  }
  return found;
}

// A bisection whose ends move to actual values, so that no gap between values takes two rounds.
float near_kth_lowest(const float* values, int64_t count, int64_t k, int64_t most, float unknown,
                      int32_t* ranks) {
  const Mask bottom = Mask{} + INT32_MIN, top = Mask{} + INT32_MAX;
  Mask under = bottom, over = top;
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec value = load(values + at);
    const Mask present = lane_numbers() < static_cast<int32_t>(smaller(count - at, kLanes));
    const Mask rank = present ? in_order((Mask)(value == value ? value : splat(unknown))) : top;
    std::memcpy(ranks + at, &rank, sizeof rank);
    under = greatest(under, present ? rank : bottom), over = least(over, rank);
  }
  int32_t low = reduce(over, least), high = reduce(under, greatest);
  for (int64_t kept = count; kept > most && low < high;) {
    const auto middle = static_cast<int32_t>((int64_t{low} + high) >> 1);
    Mask tally{};
    under = bottom, over = top;
    for (int64_t at = 0; at < count; at += kLanes) {
      const Mask rank = load_integers(ranks + at), beyond = rank > middle;
      tally = beyond ? tally : tally + 1;
      under = beyond ? under : greatest(under, rank), over = beyond ? least(over, rank) : over;
    }
    const int64_t found = reduce(tally, [](Mask a, Mask b) { return a + b; });
    if (found >= k) {
      kept = found, high = reduce(under, greatest);
    } else {
      low = reduce(over, least);
    }
  }
  return __builtin_bit_cast(float, in_order(high));
}

}  // namespace fastmlr::FASTMLR_ISA
