// Streaming selection of each row's k lowest costs.
#pragma once

#include "cpu/common/select.h"

namespace fastmlr::FASTMLR_ISA {

// Each row has an unsorted buffer of about 2k keys, and a bound that rejects most costs in vector
// registers. A full buffer is cut back to about its k best, which tightens the bound.
class Selection {
 public:
  Selection(Context& context, int64_t rows, int64_t candidates, int64_t k)
      : k_(k),
        capacity_(smaller(round_up(k + larger(k, 24), 8), candidates + 1)),
        keys_(reserve<Key>(context, rows * capacity_)),
        limits_(reserve<Key>(context, rows)),
        counts_(reserve<uint32_t>(context, rows)),
        bounds_(reserve<float>(context, round_up(rows, kLanes))) {}

  void reset(int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      counts_[row] = 0, bounds_[row] = INFINITY, limits_[row] = ~Key{0};
    }
  }

  // A cost above its row's bound cannot be among the k lowest. Padded to whole vectors.
  const float* bounds() const { return bounds_; }

  FASTMLR_INLINE void offer(int64_t row, float cost, int64_t index) const {
    const Key key = make_key(cost, index);
    const uint32_t count = counts_[row] + (key <= limits_[row]);
    keys_[row * capacity_ + std::exchange(counts_[row], count)] = key;
    if (count == capacity_) [[unlikely]] {
      cut_back(row);
    }
  }

  // The row's k lowest keys, in no order.
  Key* best(int64_t row) const {
    Key* keys = keys_ + row * capacity_;
    if (counts_[row] > k_) keep_lowest(keys, counts_[row], k_);
    return keys;
  }

 private:
  __attribute__((noinline)) void cut_back(int64_t row) const {
    Key& bound = limits_[row];
    counts_[row] =
        keep_about_lowest(keys_ + row * capacity_, capacity_, k_, k_ + (capacity_ - k_) / 6, bound);
    bounds_[row] = cost_of(bound);
  }

  int64_t k_, capacity_;
  Key *keys_, *limits_;  // a limit is the bound with an index, which settles ties
  uint32_t* counts_;
  float* bounds_;
};

// Calls visit(j) for each j in [0, count) that the masks rejected(0), rejected(kLanes), ... let
// through. Taking 64 columns at a time leaves one hard-to-predict branch for all of them.
template <typename Rejected, typename Visit>
FASTMLR_INLINE void for_each_survivor(int64_t count, Rejected rejected, Visit visit) {
  for (int64_t first = 0; first < count; first += 64) {
    uint64_t bits = 0;
    if (count - first >= 64) {
#pragma GCC unroll 16
      for (int j = 0; j < 64; j += kLanes) bits |= uint64_t{to_bits(rejected(first + j))} << j;
    } else {
      bits = ~uint64_t{0} << (count - first);
      for (int j = 0; first + j < count; j += kLanes) {
        bits |= uint64_t{to_bits(rejected(first + j))} << j;
      }
    }
    for (bits = ~bits; bits; bits &= bits - 1) visit(first + __builtin_ctzll(bits));
  }
}

}  // namespace fastmlr::FASTMLR_ISA
