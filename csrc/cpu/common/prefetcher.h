// Fetching the next tiles while the present ones are multiplied.
//
// A core waits ten times longer for the L3 cache or memory than for its own L2 cache, and its
// prefetcher does not foresee a jump to another tile. A product leaves the memory system idle, so
// it takes a list of what its caller will read next, and requests a little of it now and then.
#pragma once

#include "common/matrix.h"
#include "cpu/common/simd.h"

namespace fastmlr::FASTMLR_ISA {

class Prefetcher {
 public:
  // `work` is the multiply-adds of the products that will be given this list.
  explicit Prefetcher(int64_t work = 0)
      : product_steps_(work / (kLanes == 16 ? 24 * 16 : 12 * kLanes)) {}

  // Lists the first rows and columns of x. What does not fit in the list or in the time is skipped.
  void add(Matrix x, int64_t rows, int64_t columns) {
    if (x.column_stride != 1) {
      std::swap(x.row_stride, x.column_stride);
      std::swap(rows, columns);
    }
    if (x.column_stride != 1 || rows <= 0 || columns <= 0 || count_ == kMostRegions) return;
    const int64_t size = element_bytes(x.dtype);
    regions_[count_++] = {reinterpret_cast<uintptr_t>(x.data), rows, columns * size,
                          x.row_stride * size};
    requests_ += rows * ceil_div(columns * size, kLinesAStep * kLine);
    // Spread over all the work, but not so densely that the requests hold up the product's loads.
    interval_ =
        product_steps_ ? smaller(larger(product_steps_ * 7 / 8 / requests_ / 8 * 8, 8), 32) : 16;
  }

  // The product's steps between calls of `step`.
  int64_t interval() const { return done_ < count_ ? interval_ : INT32_MAX; }

  // Requests a few cache lines.
  FASTMLR_INLINE void step() {
    if (at_ < row_end_) {
#pragma GCC unroll 8
      for (int line = 0; line < kLinesAStep; ++line)
        __builtin_prefetch(reinterpret_cast<const void*>(at_ + line * kLine), 0, 2);
      at_ += kLinesAStep * kLine;
    }
    if (at_ >= row_end_ && done_ < count_) {
      Region& region = regions_[done_];
      at_ = region.row / kLine * kLine;
      row_end_ = region.row + region.row_bytes;
      region.row += region.stride;
      done_ += --region.rows == 0;
    }
  }

 private:
  static constexpr int kMostRegions = 10, kLinesAStep = 4;
  static constexpr uintptr_t kLine = 64;

  struct Region {
    uintptr_t row;  // the first that is still to be requested
    int64_t rows, row_bytes, stride;
  };

  int64_t product_steps_, requests_ = 0, interval_ = 0;
  uintptr_t at_ = 0, row_end_ = 0;
  int done_ = 0, count_ = 0;
  Region regions_[kMostRegions];
};

}  // namespace fastmlr::FASTMLR_ISA
