// How a tensor crosses from Python into any native kernel.
#pragma once

#include <cstdint>

namespace fastmlr {

// In the order of fastmlr/backends/native.py.
enum class Dtype : int { float32, float16, bfloat16, float64 };

// A strided [batch, rows, columns] view, read in place. Strides count elements and may be 0.
struct Matrix {
  const void* data = nullptr;  // null: the optional argument is absent
  Dtype dtype = Dtype::float32;
  int64_t batch_stride = 0, row_stride = 0, column_stride = 1;
};

}  // namespace fastmlr
