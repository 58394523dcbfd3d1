// Conversions from the plain integers and tuples that Python passes to the bindings.
#pragma once

#include <cstdint>
#include <tuple>

#include "matrix.h"

namespace fastmlr {

using Address = std::uintptr_t;
using MatrixArgument = std::tuple<Address, int, int64_t, int64_t, int64_t>;

template <typename T>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

inline Matrix matrix(const MatrixArgument& argument) {
  const auto [address, dtype, batch_stride, row_stride, column_stride] = argument;
  return {pointer<const void>(address), Dtype{dtype}, batch_stride, row_stride, column_stride};
}

}  // namespace fastmlr
