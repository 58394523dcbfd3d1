// What the bindings see of the CUDA kernels. Outputs are contiguous and row-major.
#pragma once

#include <cstdint>

#include "matrix.h"

namespace fastmlr::gpu {

// Kernels never allocate. Called without a workspace, an op only adds up the bytes it needs.
struct Context {
  int device;
  void* stream;
  int processors;   // the device's multiprocessors
  bool allow_tf32;  // whether products may round their operands to 11 bits
  char* workspace = nullptr;
  int64_t bytes = 0;
};

struct Stress {
  int64_t batch, n, m;
  Matrix z, dissimilarity, weights;
  float* value;     // [batch]
  float* gradient;  // [batch, n, m] or null
};

struct Dcca {
  int64_t batch, n, m;
  double alpha;
  Matrix sides[2];      // P and E
  float* value;         // [batch]
  float* gradients[2];  // each [batch, n, m] or null
};

// Both throw std::runtime_error if a launch fails.
void stress(const Stress& job, Context& context);
void dcca(const Dcca& job, Context& context);

}  // namespace fastmlr::gpu
