// The form in which the search's screens read rows: centred, transposed 16 at a time, and for the
// int8 screen rounded to bytes.
#pragma once

#include "cpu/common/schedule.h"
#include "cpu/common/tile.h"
#include "cpu/ops/search/plan.h"

namespace fastmlr::FASTMLR_ISA {

// A float, or four bytes of a row. A group is [steps, kGroup] words, and a panel is four groups.
using Word [[gnu::may_alias]] = uint32_t;
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
constexpr int kGroup = 16, kPanelRows = PackedLayout::kPanelRows;

// Queries are taken a strip at a time. That makes 6 × 4 sums where there are 32 vector registers,
// and 6 × 2 where there are 16.
constexpr int kStrip = 6, kVectorsAtOnce = kLanes == 16 ? 4 : 2;

FASTMLR_INLINE Words load(const Word* from) {
  Words words;
  std::memcpy(&words, from, sizeof words);
  return words;
}
FASTMLR_INLINE void store(Word* to, Words words) { std::memcpy(to, &words, sizeof words); }

FASTMLR_INLINE Vec magnitude(Vec x) { return (Vec)((Mask)x & INT32_MAX); }
FASTMLR_INLINE Vec higher(Vec a, Vec b) { return a > b ? a : b; }
FASTMLR_INLINE Vec lower(Vec a, Vec b) { return a < b ? a : b; }

// For each row x of a panel.
struct PanelFacts {
  float squares[kPanelRows];  // ‖x‖², or NaN for a row that no screen may rule out
  float steps[kPanelRows];    // x is about step · bytes
  float errors[kPanelRows];   // ‖x − step · bytes‖²
};

// In packed rows, the facts follow the panel's bytes.
inline const PanelFacts& facts_after(const Word* panel, int64_t width) {
  return *reinterpret_cast<const PanelFacts*>(panel + kPanelRows * width / 4);
}

// A cosine's scale as a float, or NaN where the row's products could overflow or lose digits.
FASTMLR_INLINE float narrowed(double scale) {
  return scale == 0 || (scale > 0x1p-50 && scale < 0x1p40) ? static_cast<float>(scale) : NAN;
}

// Writes scale · row − centre for `count` ≤ kGroup rows as a group of floats, padded to `width`
// coordinates, and their squared norms. Without `scales` each is 1.
void centre_group(Matrix rows, int64_t count, int64_t d, int64_t width, const double* scales,
                  const float* centre, float* group, float* squares);

// Without integer dot products, a processor multiplies bytes in pairs and adds them up in 16 bits.
// Rows and queries are rounded so that this is exact. Over a run of kRun words, a 16-bit sum takes
// the low or the high pair of each word, and by Cauchy-Schwarz it is at most the product of the
// two sides' `run_norm`. One pair, with the rows' bytes raised by 128, is at most 255 · `pair`.
constexpr int64_t kRun = 8;
struct ByteLimits {
  float pair, run_norm;
};
constexpr ByteLimits kRowLimits{255, 200}, kQueryLimits{128, 163};
static_assert(kRowLimits.run_norm * kQueryLimits.run_norm <= INT16_MAX);
static_assert(255 * kQueryLimits.pair <= INT16_MAX);

// Rounds a group of floats to bytes within the limits, each stored plus 128.
void round_group(const float* group, const float* squares, int64_t width, ByteLimits limits,
                 Word* bytes, float* steps, float* errors);

// The rows that a search reads, and what their panels are made with.
struct Source {
  Matrix rows;
  int64_t n, d;
  const double* scales;
  const float* centre;

  // Makes the panel that starts at row `first`, and its facts: for the float32 screen only the
  // squares. `scratch` has room for a group of floats.
  void make_panel(Screen screen, int64_t first, Word* panel, PanelFacts& facts,
                  float* scratch) const;
};

// Each row's 1 / ‖row‖. `scratch` has room for a row.
void find_scales(Matrix rows, int64_t n, int64_t d, Team team, const Buffers<float>& scratch,
                 double* scales);

// For each coordinate, the value among a sample of the rows that is closest to the sample's mean.
// `scratch` has room for 2 · width floats.
void find_centre(Matrix rows, int64_t n, int64_t d, const double* scales, float* centre,
                 float* scratch);

// Row i as floats: in place if possible, and otherwise in `scratch`.
FASTMLR_INLINE const float* plain_row(Matrix rows, int64_t i, int64_t d, float* scratch) {
  if (has_plain_rows(rows)) return static_cast<const float*>(rows.data) + i * rows.row_stride;
  copy(shifted(rows, 0, i, 0), 1, d, {scratch, d});
  return scratch;
}

}  // namespace fastmlr::FASTMLR_ISA
