// From global to shared memory, a tile at a time. What lies outside the matrix arrives as 0.
#pragma once

#include "common/matrix.h"
#include "cuda/common/block.cuh"

namespace fastmlr::gpu {

// A row-major float matrix whose rows start on multiples of 16 bytes.
struct Panel {
  const float* data;
  int64_t rows, columns, stride;
};

// Starts to copy the kRows × kColumns tile at (row, column). `column` is a multiple of 4.
template <int kRows, int kColumns, int kStride>
FASTMLR_DEVICE void copy_tile(float* tile, const Panel& source, int64_t row, int64_t column) {
  constexpr int kAcross = kColumns / 4, kDown = kThreads / kAcross;
  const int top = thread_number() / kAcross, left = thread_number() % kAcross * 4;
  const int64_t start = (row + top) * source.stride + column + left;
  float* const target = tile + top * kStride + left;
  // Bounds would take more instructions than the copies, and most tiles need none.
  if (row + kRows <= source.rows && column + kColumns <= source.columns) {
#pragma unroll
    for (int r = 0; r < kRows; r += kDown) {
      copy_async<4>(target + r * kStride, source.data + start + r * source.stride, 4);
    }
    return;
  }
  const int count = count_before(source.columns, column + left, 4);
  const int rows = count ? count_before(source.rows, row + top, kRows) : 0;
#pragma unroll
  for (int r = 0; r < kRows; r += kDown) {
    copy_async<4>(target + r * kStride, source.data + (r < rows ? start + r * source.stride : 0),
                  r < rows ? count : 0);
  }
}

// Calls visit(read) with a function that gives the element at an offset as a float. This keeps the
// choice of dtype outside the caller's loop, so that its loads are in flight together.
template <typename Visit>
FASTMLR_DEVICE void with_reader(const Matrix& x, Visit visit) {
  if (x.dtype == Dtype::float32) {
    visit([&](int64_t at) { return __ldg(static_cast<const float*>(x.data) + at); });
  } else if (x.dtype == Dtype::float64) {
    visit([&](int64_t at) {
      return static_cast<float>(__ldg(static_cast<const double*>(x.data) + at));
    });
  } else {
    visit([&](int64_t at) {
      const uint16_t bits = __ldg(static_cast<const uint16_t*>(x.data) + at);
      return x.dtype == Dtype::float16 ? from_float16(bits) : __uint_as_float(uint32_t{bits} << 16);
    });
  }
}

// A square tile in shared memory. The padding spreads its columns over the banks.
template <int kSize>
struct alignas(16) Tile {
  static constexpr int kStride = kSize + 4;
  float at[kSize][kStride];

  // Starts to load from (row, column) of one [rows, columns] problem, of any dtype and strides.
  FASTMLR_DEVICE void load(const Matrix& x, int64_t problem, int64_t rows, int64_t columns,
                           int64_t row, int64_t column) {
    float* const tile = reinterpret_cast<float*>(this);
    const auto* const floats = static_cast<const float*>(x.data);
    const int64_t origin = problem * x.batch_stride;
    if (x.dtype == Dtype::float32 && x.column_stride == 1 && x.row_stride % 4 == 0 &&
        reinterpret_cast<uintptr_t>(floats + origin) % 16 == 0) {
      const Panel panel{floats + origin, rows, columns, x.row_stride};
      return copy_tile<kSize, kSize, kStride>(tile, panel, row, column);
    }

    const auto* const halves = static_cast<const uint16_t*>(x.data);
    if ((x.dtype == Dtype::float16 || x.dtype == Dtype::bfloat16) && x.column_stride == 1 &&
        x.row_stride % 8 == 0 && reinterpret_cast<uintptr_t>(halves + origin) % 16 == 0 &&
        row + kSize <= rows && column + kSize <= columns) {
      return widen(halves + origin + row * x.row_stride + column, x.row_stride, x.dtype);
    }

    // Neighbouring threads take neighbours in memory, and each thread steps along the other axis.
    constexpr int kStep = kThreads / kSize, kCount = kSize / kStep, kBatch = 8;
    const bool by_rows = x.column_stride <= x.row_stride;
    const int slow = thread_number() / kSize, fast = thread_number() % kSize;
    const int top = by_rows ? slow : fast, left = by_rows ? fast : slow;
    const int down = count_before(rows, row + top, kSize);
    const int across = count_before(columns, column + left, kSize);
    const int reach = down && across ? (by_rows ? down : across) : 0;
    const int64_t start = origin + (row + top) * x.row_stride + (column + left) * x.column_stride;
    const int64_t step = kStep * (by_rows ? x.row_stride : x.column_stride);
    float* const target = tile + top * kStride + left;
    const int target_step = kStep * (by_rows ? kStride : 1);

    if (x.dtype == Dtype::float32) {
#pragma unroll 4
      for (int k = 0; k < kCount; ++k) {
        const bool inside = k * kStep < reach;
        copy_async<1>(target + k * target_step, floats + (inside ? start + k * step : 0), inside);
      }
      return;
    }
    with_reader(x, [&](auto read) {
#pragma unroll 1
      for (int first = 0; first < kCount; first += kBatch) {
        float values[kBatch];
#pragma unroll
        for (int k = 0; k < kBatch; ++k) {
          values[k] = read((first + k) * kStep < reach ? start + (first + k) * step : 0);
        }
#pragma unroll
        for (int k = 0; k < kBatch; ++k) {
          target[(first + k) * target_step] = (first + k) * kStep < reach ? values[k] : 0;
        }
      }
    });
  }

 private:
  // A whole tile of a half type, eight numbers to a load.
  FASTMLR_DEVICE void widen(const uint16_t* corner, int64_t stride, Dtype dtype) {
    constexpr int kAcross = kSize / 8, kDown = kThreads / kAcross, kCount = kSize / kDown;
    const int top = thread_number() / kAcross, left = thread_number() % kAcross * 8;
    float4 words[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      words[k] = __ldg(reinterpret_cast<const float4*>(corner + (top + k * kDown) * stride + left));
    }
    const auto store = [&](auto to_float) {
      const auto four = [&](float first, float second) {
        const uint32_t a = __float_as_uint(first), b = __float_as_uint(second);
        return float4{to_float(a), to_float(a >> 16), to_float(b), to_float(b >> 16)};
      };
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        auto* const target = reinterpret_cast<float4*>(&at[top + k * kDown][left]);
        target[0] = four(words[k].x, words[k].y);
        target[1] = four(words[k].z, words[k].w);
      }
    };
    if (dtype == Dtype::float16) {
      store([](uint32_t bits) { return from_float16(static_cast<uint16_t>(bits)); });
    } else {
      store([](uint32_t bits) { return __uint_as_float(bits << 16); });
    }
  }
};

// Makes all that the block has started to load visible to all of it.
FASTMLR_DEVICE void finish_loads() {
  commit_copies();
  await_copies<0>();
  __syncthreads();
}

}  // namespace fastmlr::gpu
