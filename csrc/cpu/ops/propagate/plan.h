#pragma once

#include "cpu/common/edges.h"
#include "cpu/common/kernel.h"

namespace fastmlr {

// The activation's signs, [batch, ceil(d / 32), n]: bit c % 32 of word c / 32 is set where
// column c was positive.
using SignWord = uint32_t;

// Forward: out = leaky(A h) + residual, writing `signs`.
// Backward: out = Aᵀ(h scaled by the slope that `signs` selects).
enum class Direction { forward, backward };
enum class Activation { none, leaky };
enum class Residual { none, added };
enum class Layout { labels_first, labels_last };  // `out` is [batch, n, d], or [batch, d, n]

struct PropagatePlan {
  int64_t batch, n, d, k;
  Direction direction;
  Activation activation;
  Residual residual_mode;
  Layout layout;
  const int64_t* indices;  // [n, k], forward
  Transpose transpose;     // backward
  const float* values;     // [n, k]
  Matrix h, residual;
  float slope;
  float* out;
  SignWord* signs;
};

struct EdgeGradientPlan {
  int64_t batch, n, d, k;
  Activation activation;
  const int64_t* indices;  // [n, k]
  const float* h;          // [batch, n, d]
  Matrix upstream;
  float slope;
  const SignWord* signs;
  float* gradient;  // [n, k]
};

FASTMLR_KERNEL(propagate, PropagatePlan);
FASTMLR_KERNEL(edge_gradient, EdgeGradientPlan);

}  // namespace fastmlr
