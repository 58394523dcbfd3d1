// SMACOF stress and its gradient for few points of many dimensions: the whole Gram matrix, then C,
// then C Z. Both products go by chunks of columns, so the points are never copied whole.
#include "cpu/common/gram.h"
#include "cpu/ops/smacof_stress/factors.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

void centre_chunk(const Points& points, const float* centre, int64_t n, int64_t left,
                  int64_t columns, Tile chunk) {
  for (int64_t i = 0; i < n; ++i) centre_point(points, centre, i, left, columns, chunk.row(i));
}

}  // namespace

void few_long_rows_stress(const StressPlan& plan, Context& context) {
  const int64_t n = plan.n, m = plan.m, product_stride = padded_stride(ShortGram::kChunk);
  const Batch batch(plan.batch, 1.5 * n * (n + 32) * m, context.threads);
  const Blocks blocks(n, ceil_div(n, kLongestBlock));
  const ShortGram gram(context, n, m, batch.workers());
  const Buffers<float> centres(context, batch.slots, m),
      norms(context, batch.slots, round_up(n, kLanes)),
      totals(context, batch.slots, round_up(n, kLanes)), strips(context, batch.slots, kStripFloats),
      products(context, batch.workers(), n * product_stride);
  if (context.sizing()) return;

  batch.run([&](int64_t problem, int slot, Team team) {
    // The gradient's own memory collects the near pairs' pull.
    const bool wanted = plan.gradient_mode == Gradient::wanted;
    const Tile gradient{wanted ? plan.gradient + problem * n * m : nullptr, m};
    const Points points =
        points_of(plan, problem, centres[slot], norms[slot], totals[slot], gradient);
    const Tile factors = gram.upper(team, [&](int64_t left, int64_t columns, Tile chunk) {
      centre_chunk(points, centres[slot], n, left, columns, chunk);
      for (int64_t i = 0; wanted && i < n; ++i) {
        std::memset(gradient.row(i) + left, 0, columns * sizeof(float));
      }
    });
    for (int64_t i = 0; i < n; ++i) points.norms[i] = factors.row(i)[i];
    double stress = 0;
    for (int64_t j = 0; j < blocks.count(); ++j) {
      for (int64_t i = 0; i <= j; ++i) {
        const Tile corner = factors.from(blocks[i].start, blocks[j].start);
        stress += find_factors(points, {blocks[i], blocks[j]}, corner, strips[slot]);
      }
    }
    plan.value[problem] = static_cast<float>(stress);
    if (!wanted) return;

    mirror_upper(factors, n);
    gram.for_each_chunk(team, [&](int64_t left, int64_t columns, Tile chunk, int64_t part) {
      const Tile product{products[part], product_stride};
      centre_chunk(points, centres[slot], n, left, columns, chunk);
      multiply(factors, chunk, n, columns, n, product, Into::overwrite);
      for (int64_t i = 0; i < n; ++i) {
        float* __restrict out = gradient.row(i) + left;
        const float total = points.totals[i], *point = chunk.row(i), *pull = product.row(i);
        for (int64_t c = 0; c < columns; ++c) out[c] = 2 * (total * point[c] - pull[c] - out[c]);
      }
    });
  });
}

}  // namespace fastmlr::FASTMLR_ISA
