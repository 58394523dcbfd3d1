#include "cpu/common/tile.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

struct Half {
  uint16_t bits;
};
struct Bfloat {
  uint16_t bits;
};

FASTMLR_INLINE float to_float(float x) { return x; }
FASTMLR_INLINE float to_float(double x) { return static_cast<float>(x); }
FASTMLR_INLINE float to_float(Bfloat x) {
  return __builtin_bit_cast(float, uint32_t{x.bits} << 16);
}

FASTMLR_INLINE float to_float(Half x) {
  // Moved into a float's fields, the magnitude is too small by the difference of the biases.
  const float magnitude = __builtin_bit_cast(float, (x.bits & 0x7fffu) << 13) * 0x1p112f;
  const uint32_t not_finite = (x.bits & 0x7c00u) == 0x7c00u ? 0x7f800000u : 0u;
  return __builtin_bit_cast(
      float, __builtin_bit_cast(uint32_t, magnitude) | not_finite | (x.bits & 0x8000u) << 16);
}

FASTMLR_INLINE Vec load_floats(const float* from) { return load(from); }

template <typename T>
FASTMLR_INLINE Vec load_floats(const T* from) {
  float floats[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) floats[lane] = to_float(from[lane]);
  return load(floats);
}

// The processor's own prefetcher does not follow short rows that lie far apart.
constexpr int64_t kRowsAhead = 16;

// Where a side is not a whole number of vectors, its last vector overlaps the one before.
template <typename T>
void copy_as(Matrix from, int64_t rows, int64_t columns, Tile to) {
  const T* data = static_cast<const T*>(from.data);
  if (from.column_stride == 1 && columns >= kLanes) {
    for (int64_t i = 0; i < rows; ++i) {
      const T* source = data + i * from.row_stride;
      float* target = to.row(i);
      prefetch(source, kRowsAhead * from.row_stride, columns);
      for (int64_t j = 0; j < columns - kLanes; j += kLanes) {
        store(target + j, load_floats(source + j));
      }
      store(target + columns - kLanes, load_floats(source + columns - kLanes));
    }
  } else if (from.row_stride == 1 && rows >= kLanes && columns >= kLanes) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const int64_t left = smaller(j, columns - kLanes);
      for (int64_t i = 0; i < rows; i += kLanes) {
        const int64_t top = smaller(i, rows - kLanes);
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int c = 0; c < kLanes; ++c) {
          const T* source = data + (left + c) * from.column_stride + top;
          prefetch(source, kRowsAhead * from.column_stride, 1);
          square[c] = load_floats(source);
        }
        transpose(square);
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) store(to.row(top + r) + left, square[r]);
      }
    }
  } else if (from.column_stride == 0) {  // the gradient of a sum
    for (int64_t i = 0; i < rows; ++i) {
      const float value = to_float(data[i * from.row_stride]);
      for (int64_t j = 0; j < columns; ++j) to.row(i)[j] = value;
    }
  } else {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        to.row(i)[j] = to_float(data[i * from.row_stride + j * from.column_stride]);
      }
    }
  }
}

// 6 × 4 accumulators where there are 32 vector registers, 6 × 2 where there are 16.
constexpr int kRows = 6, kVectors = kLanes == 16 ? 4 : 2, kPanel = kVectors * kLanes;
// A panel of b stays in the L1 cache while the rows of a stream past it.
constexpr int64_t kDepth = kLanes == 16 ? 128 : 256;

template <int rows, int vectors>
FASTMLR_INLINE void multiply_in_registers(const float* a, int64_t a_row, int64_t a_step,
                                          const float* b, int64_t b_step, int64_t depth, Tile c,
                                          Into into) {
  Vec sums[rows][vectors] = {};
#pragma GCC unroll 4
  for (int64_t p = 0; p < depth; ++p) {
    Vec right[vectors];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) right[v] = load(b + p * b_step + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < rows; ++r) {
      const Vec left = splat(a[r * a_row + p * a_step]);
#pragma GCC unroll 4
      for (int v = 0; v < vectors; ++v) sums[r][v] += left * right[v];
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < vectors; ++v) {
      float* target = c.row(r) + v * kLanes;
      store(target, into == Into::add ? load(target) + sums[r][v] : sums[r][v]);
    }
  }
}

template <int vectors>
__attribute__((noinline)) void multiply_panel(const float* a, int64_t a_row, int64_t a_step,
                                              const float* b, int64_t b_step, int64_t rows,
                                              int64_t depth, Tile c, Into into) {
  for (int64_t i = 0; i < rows;) {
    // Seven or eight last rows go as two halves: one or two alone cannot keep the FMA units busy.
    const int64_t rest = rows - i, height = rest == 7 || rest == 8 ? 4 : smaller(rest, kRows);
    with_constant<kRows>(height, [&](auto height) __attribute__((always_inline)) {
      multiply_in_registers<height(), vectors>(a + i * a_row, a_row, a_step, b, b_step, depth,
                                               c.from(i, 0), into);
    });
    i += height;
  }
}

void multiply_panels(Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, Tile c,
                     Into into, bool upper) {
  for (int64_t p = 0; p < depth; p += kDepth, into = Into::add) {
    const float* left = static_cast<const float*>(a.data) + p * a.column_stride;
    const float* right = static_cast<const float*>(b.data) + p * b.row_stride;
    for (int64_t j = 0; j < columns; j += kPanel) {
      with_constant<kVectors>(ceil_div(columns - j, kLanes), [&](auto vectors) {
        multiply_panel<vectors()>(left, a.row_stride, a.column_stride, right + j, b.row_stride,
                                  upper ? smaller(rows, j + kPanel) : rows,
                                  smaller(kDepth, depth - p), c.from(0, j), into);
      });
    }
  }
}

}  // namespace

void copy(Matrix from, int64_t rows, int64_t columns, Tile to) {
  switch (from.dtype) {
    case Dtype::float32:
      return copy_as<float>(from, rows, columns, to);
    case Dtype::float16:
      return copy_as<Half>(from, rows, columns, to);
    case Dtype::bfloat16:
      return copy_as<Bfloat>(from, rows, columns, to);
    case Dtype::float64:
      return copy_as<double>(from, rows, columns, to);
  }
}

void pack(Matrix from, int64_t rows, int64_t columns, Tile to) {
  if (columns % kLanes) {
    for (int64_t i = 0; i < rows; ++i) store(to.row(i) + columns / kLanes * kLanes, Vec{});
  }
  copy(from, rows, columns, to);
}

void multiply(Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, Tile c, Into into) {
  multiply_panels(a, b, rows, columns, depth, c, into, false);
}

void multiply_upper(Matrix a, Matrix b, int64_t size, int64_t depth, Tile c, Into into) {
  multiply_panels(a, b, size, size, depth, c, into, true);
}

void mirror_upper(Tile square, int64_t size) {
  for (int64_t top = 0; top < size; top += kLanes) {
    const int64_t next = smaller(top + kLanes, size);
    for (int64_t i = top; i < next; ++i) {
      for (int64_t j = i + 1; j < next; ++j) square.row(j)[i] = square.row(i)[j];
    }
    copy(transposed(square.from(top, next)), size - next, next - top, square.from(next, top));
  }
}

}  // namespace fastmlr::FASTMLR_ISA
