// Integer work on a graph of n rows with k slots each. The functions are static, so that each
// instruction set keeps its own copy.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <stdexcept>

namespace fastmlr {

// The edges that point at label j are edges[offsets[j]] to edges[offsets[j + 1] - 1], each as
// its flat position in the [n, k] graph.
struct Transpose {
  const int64_t *offsets, *edges;
};

// Whether all the indices lie in [0, n).
static inline bool all_below(const int64_t* indices, int64_t count, int64_t n) {
  uint64_t signs = 0;  // the top bit is set by an index below 0 or above n - 1
  for (int64_t at = 0; at < count; ++at) {
    const auto index = static_cast<uint64_t>(indices[at]);
    signs |= index | (static_cast<uint64_t>(n - 1) - index);
  }
  return !(signs >> 63);
}

// LabelGraph checks its indices when it is built, but they can be overwritten in place later.
static inline void check_indices(const int64_t* indices, int64_t n, int64_t k) {
  if (!all_below(indices, n * k, n)) {
    throw std::invalid_argument("graph.indices must lie in [0, n), got an index outside it");
  }
}

// A stable counting sort, so a label's incoming edges are always summed in the same order.
static inline Transpose transpose_graph(const int64_t* indices, int64_t n, int64_t k,
                                        int64_t* offsets, int64_t* edges) {
  check_indices(indices, n, k);
  std::fill_n(offsets, n + 1, 0);
  for (int64_t edge = 0; edge < n * k; ++edge) ++offsets[indices[edge]];
  std::partial_sum(offsets, offsets + n + 1, offsets);
  for (int64_t edge = n * k; edge-- > 0;) edges[--offsets[indices[edge]]] = edge;
  return {offsets, edges};
}

}  // namespace fastmlr
