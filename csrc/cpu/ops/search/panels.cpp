#include "cpu/ops/search/panels.h"

#include "cpu/common/rows.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

FASTMLR_INLINE Vec centre_lanes(float* lanes, int64_t width, Vec scale, const float* centre) {
  Vec squares[4] = {};
  for (int64_t c = 0; c < width; c += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      float* at = lanes + (c + i) * kGroup;
      const Vec x = load(at) * scale - centre[c + i];
      store(at, x);
      squares[i] += x * x;
    }
  }
  return (squares[0] + squares[1]) + (squares[2] + squares[3]);
}

// The finest step at which the rounded rows keep within the limits.
FASTMLR_INLINE Vec choose_steps(const float* lanes, int64_t width, ByteLimits limits) {
  Vec largest[2] = {}, pair[2] = {}, run_square{};
  for (int64_t first = 0; first < width; first += 4 * kRun) {
    Vec squares[2][2] = {};
    for (int64_t c = first; c < smaller(width, first + 4 * kRun); c += 4) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const float* at = lanes + (c + 2 * half) * kGroup;
        const Vec x = magnitude(load(at)), y = magnitude(load(at + kGroup));
        largest[half] = higher(largest[half], higher(x, y));
        pair[half] = higher(pair[half], x + y);
        squares[half][0] += x * x, squares[half][1] += y * y;
      }
    }
    for (const auto& half : squares) run_square = higher(run_square, half[0] + half[1]);
  }
  // Rounding adds up to 1/2 to each byte, so 1 to a pair and √(2 · kRun) / 2 to a run's norm. The
  // further 1/8 is for the rounding of these floats, and the last term for their underflow.
  const float run_room = limits.run_norm - std::sqrt(2.0f * kRun) / 2 - 0.125f;
  const Vec steps = higher(higher(largest[0], largest[1]) * (1.0f / 127),
                           higher(pair[0], pair[1]) * (1 / (limits.pair - 1.125f)));
  return higher(steps, square_root(run_square).value * (1 / run_room)) + 0x1p-60f;
}

}  // namespace

void centre_group(Matrix rows, int64_t count, int64_t d, int64_t width, const double* scales,
                  const float* centre, float* group, float* squares) {
  const int64_t filled = count < kGroup ? 0 : d;
  std::memset(group + filled * kGroup, 0, (width - filled) * kGroup * sizeof(float));
  copy(transposed(rows), d, count, {group, kGroup});
  float factors[kGroup] = {};
  for (int64_t r = 0; scales && r < count; ++r) factors[r] = narrowed(scales[r]);
  for (int r = 0; r < kGroup; r += kLanes) {
    const Vec scale = scales ? load(factors + r) : splat(1);
    // The zero vector has cosine 0 with everything, as if it were a unit vector on an extra axis.
    const Vec square = centre_lanes(group + r, width, scale, centre) + keep(scale == 0, splat(1));
    store(squares + r, square < 0x1p120f ? square : splat(NAN));  // so that no product overflows
  }
}

void round_group(const float* group, const float* squares, int64_t width, ByteLimits limits,
                 Word* bytes, float* steps, float* errors) {
  // The sum with this is rounded to a whole number. Its low byte is that number plus 128, and the
  // next two are 0.
  constexpr float kShift = 0x1p23f + 128;
  for (int r = 0; r < kGroup; r += kLanes) {
    const Vec step = choose_steps(group + r, width, limits), stretch = 1 / step;
    const Mask usable = load(squares + r) >= 0;
    Vec error[4] = {};
    for (int64_t c = 0; c < width; c += 4) {
      Words word{};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const Vec x = load(group + (c + i) * kGroup + r), shifted = x * stretch + kShift;
        const Vec gap = x - (shifted - kShift) * step;
        error[i] += gap * gap;
        word = i == 0 ? (Words)shifted & 0xff : word | (Words)shifted << 8 * i;
      }
      store(bytes + c / 4 * kGroup + r, usable ? word : Words{} + 0x80808080u);
    }
    store(steps + r, step);
    store(errors + r, (error[0] + error[1]) + (error[2] + error[3]));
  }
}

void Source::make_panel(Screen screen, int64_t first, Word* panel, PanelFacts& facts,
                        float* scratch) const {
  const int64_t width = round_up(d, 16);
  for (int64_t r = 0; r < kPanelRows; r += kGroup) {
    const int64_t j = smaller(first + r, n - 1), count = smaller(kGroup, n - j);
    float* group = screen == Screen::int8 ? scratch : reinterpret_cast<float*>(panel + r * width);
    centre_group(shifted(rows, 0, j, 0), count, d, width, scales ? scales + j : nullptr, centre,
                 group, facts.squares + r);
    if (screen == Screen::int8) {
      round_group(group, facts.squares + r, width, kRowLimits, panel + r * width / 4,
                  facts.steps + r, facts.errors + r);
    }
  }
}

void find_scales(Matrix rows, int64_t n, int64_t d, Team team, const Buffers<float>& scratch,
                 double* scales) {
  team.run_ranges(n, 256, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t j = begin; j < end; ++j) {
      scales[j] = inverse_norm(plain_row(rows, j, d, scratch[worker]), d);
    }
  });
}

// Unlike the mean itself, such a value is not drawn away by a few rows that lie far out.
void find_centre(Matrix rows, int64_t n, int64_t d, const double* scales, float* __restrict centre,
                 float* scratch) {
  const int64_t count = smaller(n, 32), width = round_up(d, 16);
  float* __restrict mean = scratch + width;
  const auto for_each_value = [&](auto visit) {
    for (int64_t sample = 0; sample < count; ++sample) {
      const int64_t j = sample * n / count;
      const float* row = plain_row(rows, j, d, scratch);
      const float scale = scales ? static_cast<float>(scales[j]) : 1;
#pragma omp simd
      for (int64_t c = 0; c < d; ++c) visit(c, row[c] * scale);
    }
  };
  for (int64_t c = 0; c < width; ++c) centre[c] = mean[c] = 0;
  const float share = 1.0f / count;
  for_each_value([&](int64_t c, float x) { mean[c] += std::abs(x) < INFINITY ? x * share : 0; });
  for_each_value([&](int64_t c, float x) {
    centre[c] = std::abs(x - mean[c]) < std::abs(centre[c] - mean[c]) ? x : centre[c];
  });
}

void pack_rows(const PackPlan& plan, Context& context) {
  const int64_t n = plan.n, d = plan.d;
  const PackedLayout layout(n, d, plan.metric);
  const Team team{useful_threads(32.0 * n * d, context.threads)};
  const Buffers<float> floats(context, team.size, kGroup * layout.width);
  if (context.sizing()) return;

  auto* centre = reinterpret_cast<float*>(plan.packed);
  double* scales = nullptr;
  if (plan.metric == Metric::cosine) {
    scales = reinterpret_cast<double*>(plan.packed + layout.scales_at);
    std::memset(scales + n, 0, (layout.height - n) * sizeof(double));
    find_scales(plan.rows, n, d, team, floats, scales);
  }
  find_centre(plan.rows, n, d, scales, centre, floats[0]);
  team.run(ceil_div(n, kPanelRows), [&](int64_t panel, int worker) {
    uint8_t* bytes = plan.packed + layout.panels_at + panel * layout.panel_bytes;
    Source{plan.rows, n, d, scales, centre}.make_panel(
        Screen::int8, panel * kPanelRows, reinterpret_cast<Word*>(bytes),
        *reinterpret_cast<PanelFacts*>(bytes + kPanelRows * layout.width), floats[worker]);
  });
}

}  // namespace fastmlr::FASTMLR_ISA
