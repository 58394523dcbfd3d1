// A layer with only a few rows, or a few labels, where tiles would leave most lanes idle.
//
// Vectors run along d instead, and both matrices are read in place. The logits are stored, for
// `label_loss`. Each thread takes a fixed part of the longer side.
#include "cpu/common/rows.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/label_loss/entries.h"
#include "cpu/ops/linear_loss/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kRun = 256;  // terms that are added in float32, before they join a double

// The rows of `hidden`, or of `weight`.
struct Side {
  const float* data;
  int64_t count, step;  // `step` leads from a row's logit to the next row's
  float* gradient;      // null unless it is wanted
};

// One row of the longer side, with its slopes: writes its gradient, and adds to those of the few.
template <int count>
FASTMLR_INLINE void add_row(const float* row, const float (&slopes)[count], const float* few,
                            int64_t d, float* gradient, float* sums) {
#pragma omp simd
  for (int64_t c = 0; c < d; ++c) {
    const float own = row[c];
    float total = 0;
#pragma GCC unroll 8
    for (int b = 0; b < count; ++b) {
      total += slopes[b] * few[b * d + c];
      sums[b * d + c] += slopes[b] * own;
    }
    gradient[c] = total;
  }
}

}  // namespace

void direct_linear_loss(const LinearLossPlan& plan, Context& context) {
  const int64_t rows = plan.rows, labels = plan.labels, d = plan.d;
  const auto side = [](Matrix x, int64_t count, int64_t step, Gradient mode, float* gradient) {
    return Side{static_cast<const float*>(x.data), count, step,
                mode == Gradient::wanted ? gradient : nullptr};
  };
  Side few = side(plan.hidden, rows, labels, plan.hidden_mode, plan.hidden_gradient);
  Side many = side(plan.weight, labels, 1, plan.weight_mode, plan.weight_gradient);
  if (labels < rows) std::swap(few, many);
  const Team team{useful_threads(3.0 * rows * labels * (d + 32),
                                 static_cast<int>(smaller(context.threads, many.count)))};

  float *logits = reserve<float>(context, rows * labels),
        *slopes = reserve<float>(context, rows * labels);
  const Buffers<float> runs(context, team.size, few.count * d), unwanted(context, team.size, d);
  const Buffers<double> totals(context, team.size, few.count * d);
  const LabelLossPlan loss{
      rows,      labels,         row_major(logits, labels), plan.targets, plan.known,
      plan.rule, plan.reduction, Gradient::wanted,          plan.value,   slopes};
  if (context.sizing()) return label_loss(loss, context);

  const auto first_of = [&](int64_t part) { return many.count * part / team.size; };
  team.run(team.size, [&](int64_t part, int) {
    for (int64_t a = first_of(part), end = first_of(part + 1); a < end; ++a) {
      for (int64_t b = 0; b < few.count; ++b) {
        const float bias = plan.bias ? plan.bias[labels < rows ? b : a] : 0;
        logits[a * many.step + b * few.step] = dot(many.data + a * d, few.data + b * d, d) + bias;
      }
    }
  });
  label_loss(loss, context);

  for (int64_t j = 0; plan.bias_mode == Gradient::wanted && j < labels; ++j) {
    double total = 0;
    for (int64_t i = 0; i < rows; ++i) total += slopes[i * labels + j];
    plan.bias_gradient[j] = static_cast<float>(total);
  }
  if (!few.gradient && !many.gradient) return;
  const int64_t size = few.count * d;
  team.run(team.size, [&](int64_t part, int) {
    [[maybe_unused]] const FlushTinyNumbers flush;
    float* run = runs[part];
    double* total = totals[part];
    std::memset(total, 0, size * sizeof(double));
    for (int64_t first = first_of(part), end = first_of(part + 1); first < end; first += kRun) {
      std::memset(run, 0, size * sizeof(float));
      with_constant<kMostDirect>(few.count, [&](auto count) {
        for (int64_t a = first; a < smaller(end, first + kRun); ++a) {
          float own[count()];
          for (int b = 0; b < count(); ++b) own[b] = slopes[a * many.step + b * few.step];
          float* gradient = many.gradient ? many.gradient + a * d : unwanted[part];
          add_row(many.data + a * d, own, few.data, d, gradient, run);
        }
      });
      for (int64_t at = 0; at < size; ++at) total[at] += run[at];
    }
  });
  if (!few.gradient) return;
  for (int part = 1; part < team.size; ++part) {
    for (int64_t at = 0; at < size; ++at) totals[0][at] += totals[part][at];
  }
  for (int64_t at = 0; at < size; ++at) few.gradient[at] = static_cast<float>(totals[0][at]);
}

}  // namespace fastmlr::FASTMLR_ISA
