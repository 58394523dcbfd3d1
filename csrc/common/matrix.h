// A floating-point tensor as a kernel reads it in place.
#pragma once

#include <cstdint>

namespace fastmlr {

enum class Dtype : int { float32, float16, bfloat16, float64 };

constexpr int64_t element_bytes(Dtype dtype) {
  return dtype == Dtype::float32 ? 4 : dtype == Dtype::float64 ? 8 : 2;
}

// A strided [batch, rows, columns] view. Strides count elements and may be 0.
struct Matrix {
  const void* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t batch_stride = 0, row_stride = 0, column_stride = 1;
};

}  // namespace fastmlr
