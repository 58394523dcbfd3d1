// Copying and multiplying tiles: the register-tiled product that all dense kernels share.
#pragma once

#include "common/matrix.h"
#include "cpu/common/prefetcher.h"
#include "cpu/common/simd.h"

namespace fastmlr::FASTMLR_ISA {

// Row-major floats.
struct Tile {
  float* data;
  int64_t stride;

  float* row(int64_t i) const { return data + i * stride; }
  Tile from(int64_t i, int64_t j) const { return {row(i) + j, stride}; }
  operator Matrix() const { return {data, Dtype::float32, 0, stride, 1}; }
};

inline Matrix row_major(const float* data, int64_t stride) {
  return {data, Dtype::float32, 0, stride, 1};
}

inline bool has_plain_rows(Matrix x) { return x.dtype == Dtype::float32 && x.column_stride == 1; }

inline Matrix transposed(Matrix a) {
  return {a.data, a.dtype, a.batch_stride, a.column_stride, a.row_stride};
}

// The view that starts at a[batch, row, column].
inline Matrix shifted(Matrix a, int64_t batch, int64_t row, int64_t column) {
  a.data = static_cast<const char*>(a.data) +
           element_bytes(a.dtype) *
               (batch * a.batch_stride + row * a.row_stride + column * a.column_stride);
  return a;
}

// Converts any dtype and strides to row-major floats.
void copy(Matrix from, int64_t rows, int64_t columns, Tile to);

// `copy`, then zeros to the end of each row's last vector.
void pack(Matrix from, int64_t rows, int64_t columns, Tile to);

enum class Into { overwrite, add };

// The product takes this many columns of b at a time. It is fastest where they are contiguous.
constexpr int64_t kPanel = (kLanes == 16 ? 4 : 2) * kLanes;

// c = a b, or c += a b. `a` is float32 with any strides; the rows of b and c must have room for
// whole vectors. An element's bits depend on its row of a and column of b, not on where they lie.
// It is meant for operands in the L2 cache, and meanwhile fetches what `prefetcher` lists.
void multiply(Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, Tile c, Into into,
              Prefetcher* prefetcher = nullptr);

// `multiply` for a symmetric product: only the upper triangle of c is sure to be written.
void multiply_upper(Matrix a, Matrix b, int64_t size, int64_t depth, Tile c, Into into,
                    Prefetcher* prefetcher = nullptr);

// to += from, in whole vectors.
inline void add_tile(Tile from, int64_t rows, int64_t columns, Tile to) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; j += kLanes)
      store(to.row(i) + j, load(to.row(i) + j) + load(from.row(i) + j));
  }
}

// `add_tile` for what `multiply_upper` writes.
inline void add_upper(Tile from, int64_t size, Tile to) {
  for (int64_t i = 0; i < size; i += kLanes) {
    add_tile(from.from(i, i), smaller(kLanes, size - i), size - i, to.from(i, i));
  }
}

// Fills the lower triangle of a square tile from the upper one. Its rows must have room for whole
// vectors.
void mirror_upper(Tile square, int64_t size);

}  // namespace fastmlr::FASTMLR_ISA
