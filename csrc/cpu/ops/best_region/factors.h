// The regions and the labels as the factors of a product: in floats, or in pairs of bfloat16s.
#pragma once

#include <algorithm>

#include "cpu/common/bfloat.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/best_region/plan.h"

namespace fastmlr::FASTMLR_ISA {

constexpr int64_t kStrip = 48;  // regions

// The floats that so many factors of a sum take.
inline int64_t floats_for(const RegionInputs& in, int64_t depth) {
  return in.in_pairs ? ceil_div(depth, 2) : depth;
}

inline void product(const RegionInputs& in, Matrix a, Matrix b, int64_t rows, int64_t columns,
                    int64_t depth, Tile c, Into into = Into::overwrite) {
  (in.in_pairs ? multiply_pairs : multiply)(a, b, rows, columns, depth, c, into, nullptr);
}

template <typename T>
FASTMLR_INLINE void read_label_as(const RegionInputs& in, int64_t label, int64_t first,
                                  int64_t count, bool centred, float* __restrict to) {
  const T *shared = static_cast<const T*>(in.labels.data) + first, *own = shared + label * in.d;
  int64_t k = 0;
  for (; k + kLanes <= count; k += kLanes)
    store(to + k, centred ? load(own + k) - load(shared + k) : load(own + k));
  if (k < count) store(to + k, Vec{});
  for (; k < count; ++k) to[k] = to_float(own[k]) - (centred ? to_float(shared[k]) : 0);
}

// Packs coordinates [first, first + width) of some labels. Under competition they may be `centred`
// on label 0: what all share cancels anyway, and would take the results' digits.
inline void read_labels(const RegionInputs& in, int64_t top, int64_t count, int64_t first,
                        int64_t width, Tile to, bool centred = true) {
  centred = centred && in.temperature;
  for (int64_t j = 0; j < count; ++j) {
    if (in.labels.dtype == Dtype::bfloat16) {
      read_label_as<Bfloat>(in, top + j, first, width, centred, to.row(j));
    } else {
      read_label_as<float>(in, top + j, first, width, centred, to.row(j));
    }
  }
}

// Rows of width d as a left factor. Floats stay where they are, and others go into `spare`.
inline Matrix left_factor(const RegionInputs& in, Matrix rows, int64_t count, Tile spare) {
  if (in.in_pairs) {
    for (int64_t i = 0; i < count; ++i) spare.row(i)[(in.d - 1) / 2] = 0;
    write(rows, count, in.d, {spare.data, Dtype::bfloat16, 2 * spare.stride});
    return spare;
  }
  if (has_plain_rows(rows)) return rows;
  copy(rows, count, in.d, spare);
  return spare;
}

// A right factor of up to kPanel columns. read(top, count, tile) packs some of its rows.
template <typename Read>
void right_factor(const RegionInputs& in, int64_t depth, int64_t width, Tile to, Read read) {
  if (!in.in_pairs) return read(0, depth, to);
  alignas(64) float buffer[kStrip * kPanel];
  for (int64_t top = 0; top < depth; top += kStrip) {
    const int64_t count = smaller(kStrip, depth - top);
    read(top, count, Tile{buffer, kPanel});
    pair_rows({buffer, kPanel}, count, width, to.from(top / 2, 0));
  }
}

// The labels as the right side of the scores' product, in panels of [d, kPanel].
struct Panels {
  // It will score so many `rows` in all. A single strip uses each panel once, so a worker then
  // packs it in passing, within its cache.
  Panels(const RegionInputs& in, int64_t rows, Context& context)
      : in(in),
        depth(floats_for(in, in.d)),
        passing(!rows || (rows <= kStrip && in.n > kPanel * context.threads)),
        data(context, passing ? context.threads * (rows > 0) : 1,
             (passing ? kPanel : round_up(in.n, kPanel)) * depth) {}

  const RegionInputs& in;
  int64_t depth;
  bool passing;
  Buffers<float> data;

  void pack_panel(int64_t first, int64_t width, float* to) const {
    constexpr int64_t kRun = 256, kStride = kRun + kLanes;  // coordinates at a time
    alignas(64) float buffer[kLanes * kStride];
    const Tile rows{buffer, kStride}, panel{to, round_up(width, kLanes)};
    for (int64_t j = 0; j < width; j += kLanes) {
      const int64_t count = smaller(kLanes, width - j);
      for (int64_t k = 0; k < in.d; k += kRun) {
        const int64_t run = smaller(kRun, in.d - k);
        read_labels(in, first + j, count, k, run, rows, !in.has_exact_pairs);
        if (in.in_pairs) pair_columns(rows, count, run, rows);
        pack(transposed(rows), floats_for(in, run), count, panel.from(floats_for(in, k), j));
      }
    }
  }

  void fill(Team team) const {
    team.run_ranges(passing ? 0 : in.n, kPanel, [&](int64_t first, int64_t end, int) {
      pack_panel(first, end - first, data[0] + first * depth);
    });
  }

  // Columns [first, end) of the scores of a `left_factor`. `first` starts a panel.
  void score(Matrix rows, int64_t count, int64_t first, int64_t end, Tile scores,
             int worker) const {
    for (; first < end; first += kPanel) {
      const int64_t width = smaller(kPanel, end - first);
      float* panel = passing ? data[worker] : data[0] + first * depth;
      if (passing) pack_panel(first, width, panel);
      product(in, rows, row_major(panel, round_up(width, kLanes)), count, width, in.d,
              scores.from(0, first));
    }
  }
};

}  // namespace fastmlr::FASTMLR_ISA
