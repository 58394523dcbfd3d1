// One pass over the logits gives a label loss and its gradient.
#include "cpu/common/schedule.h"
#include "cpu/ops/label_loss/entries.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kBlockEntries = 2048;  // a block's three tiles then fit the L1 cache
constexpr int64_t kMostSums = 1024;      // of runs of blocks, which are added up in order
constexpr int kWorkPerEntry = 40;        // in multiply-adds

// Stores the first `count` lanes, or all of them.
FASTMLR_INLINE void store_some(float* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  for (int lane = 0; lane < count; ++lane) to[lane] = v[lane];
}

// The block of `matrix` in place where whole vectors can be read there, or else copied to `spare`.
Tile readable(Matrix matrix, Block block, Tile spare) {
  const Matrix part = shifted(matrix, 0, block.first_row, block.first_label);
  if (has_plain_rows(part) && block.labels % kLanes == 0) {
    return {const_cast<float*>(static_cast<const float*>(part.data)), part.row_stride};
  }
  pack(part, block.rows, block.labels, spare);
  return spare;
}

Tile readable(const Labels& source, Block block, Tile spare) {
  if (source.form == Labels::Form::floats) return readable(source.floats, block, spare);
  unpack(source, block, Layout::by_row, spare);
  return spare;
}

// Returns the sum of the block's losses.
double run_block(const LabelLossPlan& plan, Block block, float scale, Tile logits, Tile targets,
                 Tile known) {
  Vec total = {};
  with_entries(plan.rule, plan.known, [&](const auto entries) {
    const bool with_losses = plan.reduction == Reduction::none;
    const bool with_gradient = plan.gradient_mode == Gradient::wanted;
    for (int64_t i = 0; i < block.rows; ++i) {
      const int64_t start = (block.first_row + i) * plan.labels + block.first_label;
      for (int64_t j = 0; j < block.labels; j += kLanes) {
        const int64_t rest = block.labels - j;
        const Term term =
            entries(load(logits.row(i) + j), load(targets.row(i) + j), known.row(i) + j, splat(1));
        total += keep(lane_numbers() < static_cast<int32_t>(rest), term.loss);
        if (with_losses) store_some(plan.value + start + j, term.loss, rest);
        if (with_gradient) store_some(plan.gradient + start + j, scale * term.slope, rest);
      }
    }
  });
  return sum(total);
}

// Where every row runs on into the next, they are one long row, with no ragged end but its last.
LabelLossPlan with_rows_joined(LabelLossPlan plan) {
  const auto runs_on = [&](Matrix x) { return x.row_stride == plan.labels * x.column_stride; };
  const auto can_join = [&](const Labels& x) {
    return x.form == Labels::Form::floats ? runs_on(x.floats) : x.form != Labels::Form::sparse;
  };
  if (runs_on(plan.logits) && can_join(plan.targets) && can_join(plan.known)) {
    plan.labels *= std::exchange(plan.rows, 1);
  }
  return plan;
}

}  // namespace

void label_loss(const LabelLossPlan& given, Context& context) {
  const LabelLossPlan plan = with_rows_joined(given);
  const int64_t width = smaller(round_up(plan.labels, kLanes), kBlockEntries);
  const int64_t height = kBlockEntries / width, across = ceil_div(plan.labels, width);
  const int64_t blocks = ceil_div(plan.rows, height) * across, run = ceil_div(blocks, kMostSums);
  const double entries = static_cast<double>(plan.rows) * plan.labels;
  const Team team{useful_threads(kWorkPerEntry * entries, context.threads)};
  const Buffers<float> tiles(context, 3 * team.size, height * width);
  double* sums = reserve<double>(context, ceil_div(blocks, run));
  if (context.sizing()) return;

  const double scale = plan.reduction == Reduction::mean ? 1 / entries : 1;
  team.run_ranges(blocks, run, [&](int64_t begin, int64_t end, int worker) {
    [[maybe_unused]] const FlushTinyNumbers flush;
    const auto spare = [&](int number) { return Tile{tiles[3 * worker + number], width}; };
    double total = 0;
    for (int64_t number = begin; number < end; ++number) {
      const int64_t row = number / across * height, label = number % across * width;
      const Block block{row, smaller(height, plan.rows - row), label,
                        smaller(width, plan.labels - label)};
      total +=
          run_block(plan, block, scale, readable(plan.logits, block, spare(0)),
                    readable(plan.targets, block, spare(1)), readable(plan.known, block, spare(2)));
    }
    sums[begin / run] = total;
  });
  if (plan.reduction == Reduction::none) return;
  double total = 0;
  for (int64_t number = 0; number < ceil_div(blocks, run); ++number) total += sums[number];
  *plan.value = static_cast<float>(scale * total);
}

}  // namespace fastmlr::FASTMLR_ISA
