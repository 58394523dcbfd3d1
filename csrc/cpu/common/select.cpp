#include "cpu/common/select.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

FASTMLR_INLINE void order(Key& low, Key& high) {
  const Key swap = (low ^ high) & -Key{high < low};
  low ^= swap;
  high ^= swap;
}

// Splits at least two keys around the median of three and returns where that lands. No branch
// depends on a key: on random keys such branches would cost more than the rest together.
int64_t partition(Key* keys, int64_t count) {
  Key &low = keys[count / 4], &middle = keys[count / 2], &high = keys[count - 1 - count / 4];
  order(low, middle);
  order(middle, high);
  order(low, middle);
  const Key pivot = middle;
  middle = keys[count - 1];
  int64_t lower = 0;
  for (int64_t i = 0; i < count - 1; ++i) {
    const Key key = keys[i];
    keys[i] = keys[lower];
    keys[lower] = key;
    lower += key < pivot;
  }
  keys[count - 1] = keys[lower];
  keys[lower] = pivot;
  return lower;
}

constexpr int64_t kFew = 16;

// A key's place is the number of keys below it.
void sort_few(Key* keys, int64_t count) {
  int64_t padded[kFew];  // signed, as vector comparisons are
  for (int64_t i = 0; i < kFew; ++i) {
    padded[i] = i < count ? static_cast<int64_t>(keys[i] ^ Key{1} << 63) : INT64_MAX;
  }
  int64_t places[kFew] = {};
  for (int64_t other = 0; other < count; ++other) {
#pragma omp simd
    for (int64_t i = 0; i < kFew; ++i) places[i] += padded[other] < padded[i];
  }
  for (int64_t i = 0; i < count; ++i)
    keys[places[i]] = static_cast<Key>(padded[i]) ^ Key { 1 } << 63;
}

}  // namespace

void keep_lowest(Key* keys, int64_t count, int64_t k) {
  while (count > kFew) {
    const int64_t below = partition(keys, count);
    if (below == k - 1) return;
    if (below >= k) {
      count = below;
    } else {
      keys += below + 1, count -= below + 1, k -= below + 1;
    }
  }
  sort_few(keys, count);
}

// Counting the keys below a guess takes a few vector instructions, so this bisects on the costs,
// and then moves the keys once. Ties and NaN defeat that, and are left to `keep_lowest`.
int64_t keep_about_lowest(Key* keys, int64_t count, int64_t k, int64_t most, Key& bound) {
  Key lowest = ~Key{0}, highest = 0;
  for (int64_t i = 0; i < count; ++i) {
    lowest = keys[i] < lowest ? keys[i] : lowest;
    highest = keys[i] > highest ? keys[i] : highest;
  }
  float low = cost_of(lowest), high = cost_of(highest);
  for (int guesses = 0; guesses < 8; ++guesses) {
    const float middle = (low + high) / 2;
    const Key guess = make_key(middle, 0);
    int64_t below = 0;
    for (int64_t i = 0; i < count; ++i) below += keys[i] <= guess;
    if (k <= below && below <= most) {
      for (int64_t i = 0, kept = 0; i < count; ++i) {
        const Key key = keys[kept] = keys[i];
        kept += key <= guess;
      }
      bound = guess;
      return below;
    }
    low = below < k ? middle : low, high = below < k ? high : middle;
  }
  keep_lowest(keys, count, k);
  bound = keys[k - 1];
  return k;
}

void sort_keys(Key* keys, int64_t count) {
  while (count > kFew) {  // recursing on the shorter side bounds the stack
    const int64_t below = partition(keys, count), above = count - below - 1;
    if (below < above) {
      sort_keys(keys, below);
      keys += below + 1, count = above;
    } else {
      sort_keys(keys + below + 1, above);
      count = below;
    }
  }
  sort_few(keys, count);
}

}  // namespace fastmlr::FASTMLR_ISA
