// Integer work on a graph's indices, the same for every instruction set.
#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "api.h"

namespace fastmlr {

// LabelGraph checks its indices when it is built, but they can be overwritten in place later.
void check_indices(const int64_t* indices, int64_t n, int64_t k) {
  if (!all_below(indices, n * k, n)) {
    throw std::invalid_argument("graph.indices must lie in [0, n), got an index outside it");
  }
}

// A stable counting sort, so a label's incoming edges are always summed in the same order.
void transpose_graph(const int64_t* indices, int64_t n, int64_t k, int64_t* offsets,
                     int64_t* edges) {
  check_indices(indices, n, k);
  std::fill_n(offsets, n + 1, 0);
  for (int64_t edge = 0; edge < n * k; ++edge) ++offsets[indices[edge]];
  std::partial_sum(offsets, offsets + n + 1, offsets);
  for (int64_t edge = n * k; edge-- > 0;) edges[--offsets[indices[edge]]] = edge;
}

}  // namespace fastmlr
