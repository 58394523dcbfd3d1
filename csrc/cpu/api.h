// What the bindings see of the CPU kernels. Plain pointers are contiguous and row-major.
#pragma once

#include <cstdint>

#include "matrix.h"

namespace fastmlr {

// Kernels never allocate. Called without a workspace, a kernel only adds up the bytes it needs.
struct Context {
  char* workspace;
  int threads;
  int64_t bytes = 0;
};

struct Stress {
  int64_t batch, n, m;
  const float* z;  // [batch, n, m]
  Matrix dissimilarity, weights;
  float* value;     // [batch]
  float* gradient;  // [batch, n, m] or null
};

struct Dcca {
  int64_t batch, n, m;
  double alpha;
  const float* sides[2];  // P and E, each [batch, n, m]
  float* value;           // [batch]
  float* gradients[2];    // each [batch, n, m] or null
};

struct Nearest {
  int64_t query_count, n, d, k;
  bool cosine;
  const float *queries, *codebook;  // [query_count, d], [n, d]
  float* distances;                 // [query_count, k]
  int64_t* indices;                 // [query_count, k]
};

// The edges that point at label j are edges[offsets[j]] to edges[offsets[j + 1] - 1], each as
// its flat position in the [n, k] graph.
struct Transpose {
  const int64_t *offsets, *edges;
};

struct Prior {
  int64_t n, d, k;
  double s, tau;            // tau = 0: no softmax
  const float* embeddings;  // [n, d], or null to read `similarity`
  Matrix similarity;
  int64_t* indices;      // [n, k]
  float *values, *kept;  // [n, k]; `kept` holds the similarities behind the values
};

struct PriorBackward {
  int64_t n, d, k;
  double s, tau;
  const float *upstream, *kept;  // [n, k]
  float* kept_gradient;          // [n, k]
  const float* embeddings;       // [n, d], or null to stop at `kept_gradient`
  const int64_t* indices;
  Transpose transpose;
  float* gradient;  // [n, d]
};

// The activation's signs, [batch, ceil(d / 32), n]: bit c % 32 of word c / 32 is set where
// column c was positive.
using SignWord = uint32_t;

// Forward: out = leaky(A h) + residual, writing `signs`. With a transpose it is the backward
// pass, out = Aᵀ(h scaled by the slope that `signs` selects).
struct Propagate {
  int64_t batch, n, d, k;
  const int64_t* indices;  // [n, k]
  const float* values;     // [n, k]
  Transpose transpose;
  Matrix h, residual;
  float slope;
  SignWord* signs;  // null: no activation
  float* out;       // [batch, n, d], or [batch, d, n] where labels_last
  bool labels_last;
};

struct EdgeGradient {
  int64_t batch, n, d, k;
  const int64_t* indices;
  const float* h;  // [batch, n, d]
  Matrix upstream;
  float slope;
  const SignWord* signs;
  float* gradient;  // [n, k]
};

struct Radii {
  int64_t n, words, k;   // 1 ≤ k < n
  const uint64_t* bits;  // [words, n]
  int32_t* radii;        // [n]
};

struct Kernels {
  void (*stress)(const Stress&, Context&);
  void (*dcca)(const Dcca&, Context&);
  void (*nearest)(const Nearest&, Context&);
  void (*prior)(const Prior&, Context&);
  void (*prior_backward)(const PriorBackward&, Context&);
  void (*propagate)(const Propagate&, Context&);
  void (*edge_gradient)(const EdgeGradient&, Context&);
  void (*radii)(const Radii&, Context&);
  double (*multiply_add)(int threads, int64_t rounds);  // returns the operations done
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

// Whether all the indices lie in [0, n). Static, so that each instruction set keeps its own copy.
static inline bool all_below(const int64_t* indices, int64_t count, int64_t n) {
  uint64_t signs = 0;  // the top bit is set by an index below 0 or above n - 1
  for (int64_t at = 0; at < count; ++at) {
    const auto index = static_cast<uint64_t>(indices[at]);
    signs |= index | (static_cast<uint64_t>(n - 1) - index);
  }
  return !(signs >> 63);
}

// Throws std::invalid_argument unless all n × k indices lie in [0, n).
void check_indices(const int64_t* indices, int64_t n, int64_t k);
void transpose_graph(const int64_t* indices, int64_t n, int64_t k, int64_t* offsets,
                     int64_t* edges);

}  // namespace fastmlr
