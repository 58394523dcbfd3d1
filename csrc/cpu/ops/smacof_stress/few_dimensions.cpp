// SMACOF stress and its gradient for points of a few dimensions, by direct differences.
//
// Reading Δ costs as much as the arithmetic here, so this takes the ordered pairs as they lie in
// its rows. That computes each distance twice, but transposes nothing.
#include "cpu/common/schedule.h"
#include "cpu/common/tile.h"
#include "cpu/ops/smacof_stress/plan.h"
#include "cpu/ops/smacof_stress/scale.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kStrip = 64, kChunk = 2048;  // the rows and columns that are summed in float
constexpr int64_t kPacked = 16;                // rows of Δ and W that are converted at a time
constexpr int64_t kAhead = 1024;               // the processor's own prefetcher stops at each page

// One thread's part of a problem.
struct Part {
  int64_t n;
  float unit;        // the length that is 1 in `coordinates`
  Tile coordinates;  // [m, n] the points, scaled and transposed
  double* gradient;  // [m, n], half of it
  Tile column_sums;  // [m, kChunk]
  Tile packed[2];    // [kPacked, kChunk] each, for Δ and W
};

// Point i against points j to j + columns - 1. Returns the stress.
template <bool weighted, int m>
FASTMLR_INLINE float row_terms(const Part& part, int64_t i, int64_t j, int64_t columns,
                               const float* delta, const float* weight) {
  const Tile others = part.coordinates.from(0, j), column_sums = part.column_sums;
  const float unit = part.unit;
  Vec point[m], row_sums[m] = {}, stress{};
  for (int c = 0; c < m; ++c) point[c] = splat(part.coordinates.row(c)[i]);
  const auto add = [&](int64_t column, Mask valid) __attribute__((always_inline)) {
    prefetch(delta, column + kAhead, 1);
    if (weighted) prefetch(weight, column + kAhead, 1);
    Vec gap[m], squares{};
    for (int c = 0; c < m; ++c) {
      gap[c] = point[c] - load(others.row(c) + column);
      squares += gap[c] * gap[c];
    }
    const Root distance = square_root(squares);
    const Vec error = distance.value * unit - load(delta + column);
    const Vec force = weighted ? load(weight + column) * error : error;
    stress += keep(valid, force * error);
    const Vec factor = keep(valid & (squares != 0), force * distance.inverse);
    for (int c = 0; c < m; ++c) {
      row_sums[c] += factor * gap[c];
      store(column_sums.row(c) + column, load(column_sums.row(c) + column) - factor * gap[c]);
    }
  };
  const int64_t own = i - j;
  for (int64_t column = 0; column < columns; column += kLanes) {
    if (column + kLanes <= columns && static_cast<uint64_t>(own - column) >= kLanes) [[likely]] {
      add(column, ~Mask{});
    } else {
      const Mask at = lane_numbers() + static_cast<int32_t>(column);
      add(column, (at < static_cast<int32_t>(columns)) & (at != static_cast<int32_t>(own)));
    }
  }
  for (int c = 0; c < m; ++c) part.gradient[c * part.n + i] += sum(row_sums[c]);
  return sum(stress);
}

// Rows top to bottom - 1 of one problem's Δ and W, from column j on.
template <bool weighted, int m>
double chunk_stress(const Part& part, Matrix delta, Matrix weights, int64_t top, int64_t bottom,
                    int64_t j) {
  const int64_t n = part.n, columns = smaller(kChunk, n - j);
  std::memset(part.column_sums.data, 0, m * part.column_sums.stride * sizeof(float));
  double stress = 0;
  for (int64_t i = top; i < bottom; i += kPacked) {
    const int64_t rows = smaller(kPacked, bottom - i);
    const auto readable = [&](Matrix matrix, Tile packed) {
      const Matrix corner = shifted(matrix, 0, i, j);
      // A row's last vector may reach into the next row, but not past the matrix.
      const bool has_room = columns % kLanes == 0 || (matrix.row_stride >= kLanes && i + rows < n);
      if (has_plain_rows(matrix) && has_room) return corner;
      pack(corner, rows, columns, packed);
      return Matrix(packed);
    };
    const Matrix near_delta = readable(delta, part.packed[0]),
                 near_weights = weighted ? readable(weights, part.packed[1]) : near_delta;
    for (int64_t row = 0; row < rows; ++row) {
      const auto row_of = [&](Matrix x) {
        return static_cast<const float*>(x.data) + row * x.row_stride;
      };
      stress += row_terms<weighted, m>(part, i + row, j, columns, row_of(near_delta),
                                       row_of(near_weights));
    }
  }
  for (int c = 0; c < m; ++c) {
    for (int64_t column = 0; column < columns; ++column)
      part.gradient[c * n + j + column] += part.column_sums.row(c)[column];
  }
  return stress;
}

}  // namespace

void few_dimensions_stress(const StressPlan& plan, Context& context) {
  const int64_t n = plan.n, m = plan.m, stride = padded_stride(smaller(n, kChunk));
  const bool weighted = plan.weighting == Weighting::given;
  const Batch batch(plan.batch, 12.0 * n * n, context.threads);
  // Each part adds up a gradient of its own, so there is one for each thread and no more.
  const int parts = batch.team_size;
  const Buffers<float> coordinates(context, batch.slots, m * padded_stride(n)),
      tiles(context, batch.workers(), (m + 2 * kPacked) * stride);
  const Buffers<double> gradients(context, batch.workers(), m * n),
      stresses(context, batch.workers(), 1);
  if (context.sizing()) return;

  batch.run([&](int64_t problem, int slot, Team team) {
    const Tile points{coordinates[slot], padded_stride(n)};
    const float* z = plan.z + problem * n * m;
    const Scale scale = scale_of(z, n * m);
    for (int64_t c = 0; c < m; ++c) {
      store(points.row(c) + round_up(n, kLanes) - kLanes, Vec{});
      for (int64_t i = 0; i < n; ++i) points.row(c)[i] = z[i * m + c] * scale.factor;
    }
    const Matrix delta = shifted(plan.dissimilarity, problem, 0, 0),
                 weights = weighted ? shifted(plan.weights, problem, 0, 0) : Matrix{};
    team.run(parts, [&](int64_t number, int) {
      const Tile tile{tiles[slot + number], stride};
      const Part part{n,      scale.inverse,
                      points, gradients[slot + number],
                      tile,   {tile.from(m, 0), tile.from(m + kPacked, 0)}};
      std::memset(part.gradient, 0, m * n * sizeof(double));
      double stress = 0;
      with_constant<kFewDimensions>(m, [&](auto width) {
        const auto run = weighted ? chunk_stress<true, width()> : chunk_stress<false, width()>;
        const int64_t end = n * (number + 1) / parts;
        for (int64_t top = n * number / parts; top < end; top += kStrip) {
          for (int64_t j = 0; j < n; j += kChunk)
            stress += run(part, delta, weights, top, smaller(end, top + kStrip), j);
        }
      });
      *stresses[slot + number] = stress;
    });

    for (int number = 1; number < parts; ++number) {
      *stresses[slot] += *stresses[slot + number];
      for (int64_t at = 0; at < m * n; ++at) gradients[slot][at] += gradients[slot + number][at];
    }
    plan.value[problem] = static_cast<float>(*stresses[slot]);
    for (int64_t i = 0; plan.gradient_mode == Gradient::wanted && i < n; ++i) {
      for (int64_t c = 0; c < m; ++c)
        plan.gradient[(problem * n + i) * m + c] =
            static_cast<float>(2 * gradients[slot][c * n + i]);
    }
  });
}

}  // namespace fastmlr::FASTMLR_ISA
