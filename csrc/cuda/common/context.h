// What a binding and a CUDA op both see. Outputs are contiguous and row-major.
#pragma once

#include <cstdint>

#include "common/matrix.h"

namespace fastmlr::gpu {

// Kernels never allocate. Called without a workspace, an op only adds up the bytes it needs.
// An op throws std::runtime_error if a launch fails.
struct Context {
  int device;
  void* stream;
  int processors;   // the device's multiprocessors
  bool allow_tf32;  // whether products may round their operands to 11 bits
  char* workspace = nullptr;
  int64_t bytes = 0;
};

}  // namespace fastmlr::gpu
