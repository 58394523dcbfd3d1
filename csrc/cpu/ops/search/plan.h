// The best rows for each query: nearest and linear_topk.
#pragma once

#include "cpu/common/kernel.h"

namespace fastmlr {

enum class Metric { euclidean, cosine, dot };

// The products that rule rows out before the rest are measured. No choice changes a result.
enum class Screen { none, float32, int8 };

struct SearchPlan {
  int64_t query_count, n, d, k, excluded;
  Metric metric;
  Screen screen;
  bool vnni;               // whether the processor has it, at the width of the chosen vectors
  const float* queries;    // [query_count, d]
  Matrix rows;             // [n, d]
  const uint8_t* packed;   // optional: the rows as `pack_rows` left them
  const float* bias;       // [n], optional, for the dot metric
  const int64_t* exclude;  // [query_count, excluded]
  float* values;           // [query_count, k]
  int64_t* indices;        // [query_count, k]
};

struct PackPlan {
  int64_t n, d;
  Metric metric;
  Matrix rows;      // [n, d]
  uint8_t* packed;  // [PackedLayout::bytes]
};

// Packed rows, the same for every instruction set: a centre, each row's scale for the cosine
// metric, and then the panels. The int8 screen reads nothing else.
struct PackedLayout {
  static constexpr int64_t kPanelRows = 64;  // rows

  constexpr PackedLayout(int64_t n, int64_t d, Metric metric)
      : width((d + 15) / 16 * 16),
        height((n + kPanelRows - 1) / kPanelRows * kPanelRows),
        panel_bytes(kPanelRows * (width + 3 * sizeof(float))),
        scales_at(width * sizeof(float)),
        panels_at(scales_at + (metric == Metric::cosine ? height * sizeof(double) : 0)),
        bytes(panels_at + height / kPanelRows * panel_bytes) {}

  int64_t width, height;  // d and n, padded
  int64_t panel_bytes, scales_at, panels_at, bytes;
};

FASTMLR_KERNEL(search, SearchPlan);
FASTMLR_KERNEL(pack_rows, PackPlan);

}  // namespace fastmlr
