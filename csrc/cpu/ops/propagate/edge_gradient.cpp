#include "cpu/common/rows.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/propagate/plan.h"
#include "cpu/ops/propagate/signs.h"

namespace fastmlr::FASTMLR_ISA {

// gradient[i, slot] = Σ over the batch of (upstream[i], scaled by its slopes) · h[indices[i, slot]]
void edge_gradient(const EdgeGradientPlan& plan, Context& context) {
  constexpr int64_t kColumns = 512, kHeight = 16;
  const int64_t n = plan.n, d = plan.d, k = plan.k, stride = padded_stride(smaller(d, kColumns));
  const Team team{useful_threads(4.0 * plan.batch * n * k * (d + 16), context.threads)};
  const Buffers<float> tiles(context, team.size, kHeight * stride);
  const Buffers<double> totals(context, team.size, kHeight * k);
  if (context.sizing()) return;

  check_indices(plan.indices, n, k);
  team.run_ranges(n, kHeight, [&](int64_t top, int64_t bottom, int worker) {
    const int64_t rows = bottom - top;
    const Tile tile{tiles[worker], stride};
    const int64_t* indices = plan.indices + top * k;
    double* total = totals[worker];
    std::memset(total, 0, rows * k * sizeof(double));
    for (int64_t problem = 0; problem < plan.batch; ++problem) {
      for (int64_t column = 0; column < d; column += kColumns) {
        const int64_t columns = smaller(kColumns, d - column);
        const float* h = plan.h + problem * n * d + column;
        pack(shifted(plan.upstream, problem, top, column), rows, columns, tile);
        if (plan.activation == Activation::leaky) {
          apply_signs(tile, rows, columns, plan.slope, signs_at(plan, problem, top, column), n);
        }
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t edge = row * k; edge < (row + 1) * k; ++edge) {
            total[edge] += dot(tile.row(row), h + indices[edge] * d, columns);
          }
        }
      }
    }
    for (int64_t edge = 0; edge < rows * k; ++edge) {
      plan.gradient[top * k + edge] = static_cast<float>(total[edge]);
    }
  });
}

}  // namespace fastmlr::FASTMLR_ISA
