// The gradient of a graph's values: one dot product for each edge.
#include <algorithm>

#include "cpu/common/rows.h"
#include "cpu/ops/propagate/edge_list.h"
#include "cpu/ops/propagate/layer.h"

namespace fastmlr::FASTMLR_ISA {

// A task takes a run of edges, whichever rows they belong to, so a hub is shared among threads.
void edge_gradient(const EdgeGradientPlan& plan, Context& context) {
  constexpr int64_t kColumns = 512, kHeight = 16, kLongestRun = 512;
  const Layer& layer = plan.layer;
  const int64_t n = layer.n, d = layer.d, edge_count = plan.edges.edge_count;
  const int64_t stride = padded_stride(smaller(d, kColumns));
  const Team team{useful_threads(4.0 * layer.batch * edge_count * (d + 16), context.threads)};
  const EdgeLister lister(plan.edges, n, context);
  const Buffers<float> tiles(context, team.size, kHeight * stride);
  if (context.sizing()) return;

  const EdgeList edges = lister.list(team.size);
  const int64_t* offsets = edges.offsets;
  const int64_t run = smaller(kLongestRun, edge_count / (4 * team.size) + 1);
  team.run_ranges(edge_count, run, [&](int64_t begin, int64_t end, int worker) {
    const Tile tile{tiles[worker], stride};
    double totals[kLongestRun] = {};
    for (int64_t first = begin; first < end;) {
      const int64_t top = std::upper_bound(offsets, offsets + n, first) - offsets - 1;
      int64_t bottom = top + 1;
      while (bottom < top + kHeight && offsets[bottom] < end) ++bottom;
      for (int64_t problem = 0; problem < layer.batch; ++problem) {
        for (int64_t left = 0; left < d; left += kColumns) {
          const int64_t columns = smaller(kColumns, d - left);
          const float* h = plan.h + problem * n * d + left;
          read_block(layer, {problem, top, bottom - top, left, columns}, tile);
          for (int64_t row = top, edge = first; row < bottom; ++row) {
            for (const int64_t last = smaller(end, offsets[row + 1]); edge < last; ++edge) {
              totals[edge - begin] +=
                  dot(tile.row(row - top), h + edges.sources[edge] * d, columns);
            }
          }
        }
      }
      first = offsets[bottom];
    }
    for (int64_t edge = begin; edge < end; ++edge) {
      plan.gradient[edge] = static_cast<float>(totals[edge - begin]);
    }
  });
}

}  // namespace fastmlr::FASTMLR_ISA
