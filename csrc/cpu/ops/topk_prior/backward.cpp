// The prior's gradient: through the weights to the kept similarities, then to the embeddings.
//
// With c_ij the gradient of cosine ij, u the unit embeddings and g_i = Σ_j (c_ij + c_ji) u_j,
// embedding i gets (g_i - (g_i · u_i) u_i) / ‖e_i‖. Neighbours point nearly the same way, so that
// difference cancels, and g is summed in double.
#include "cpu/common/edges.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/topk_prior/plan.h"
#include "cpu/ops/topk_prior/weights.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

void kept_gradient(const PriorBackwardPlan& plan, int64_t i, double* slopes, float* out) {
  const int64_t k = plan.k;
  const float *kept = plan.kept + i * k, *upstream = plan.upstream + i * k;
  const double sigma = weigh_row(kept, k, plan.weights, slopes);
  if (plan.weights.form == RowWeights::Form::softmax) {
    const double mean = sum_in_double(k, [&](int64_t j) { return upstream[j] * slopes[j]; });
    for (int64_t j = 1; j < k; ++j) slopes[j] *= (upstream[j] - mean) / plan.weights.tau;
  } else {
    for (int64_t j = 1; j < k; ++j) slopes[j] = upstream[j];
  }
  const double mean =
      sum_in_double(k - 1, [&](int64_t j) { return slopes[j + 1] * positive_part(kept[j + 1]); }) /
      sigma;
  out[0] = 0;
  for (int64_t j = 1; j < k; ++j) {
    out[j] = kept[j] <= 0 ? 0 : static_cast<float>(plan.weights.s / sigma * (slopes[j] - mean));
  }
}

// Adds weighted rows to `total`, several in each pass over it.
class RowSum {
 public:
  RowSum(double* total, int64_t d) : total_(total), d_(d) {
    std::memset(total, 0, d * sizeof(double));
  }

  void add(double weight, const float* row) {
    weights_[count_] = weight, rows_[count_] = row;
    if (++count_ == kGroup) flush();
  }

  void flush() {
    if (count_ == 0) return;
    with_constant<kGroup>(std::exchange(count_, 0), [&](auto count) {
      const RowSum group = *this;  // a local copy stays in registers
#pragma omp simd
      for (int64_t c = 0; c < group.d_; ++c) {
        double total = group.total_[c];
        for (int r = 0; r < count(); ++r) total += group.weights_[r] * group.rows_[r][c];
        group.total_[c] = total;
      }
    });
  }

 private:
  static constexpr int kGroup = 6;
  double* total_;
  int64_t d_;
  int count_ = 0;
  double weights_[kGroup] = {};
  const float* rows_[kGroup] = {};
};

void embedding_gradient(const PriorBackwardPlan& plan, int64_t i, const float* slopes,
                        Transpose transpose, const double* scales, double* total) {
  const int64_t d = plan.d, k = plan.k;
  RowSum neighbours(total, d);
  const auto add = [&](int64_t edge, int64_t j) {
    const float slope = slopes[edge];
    if (slope != 0) neighbours.add(slope * scales[j], plan.embeddings + j * d);
  };
  for (int64_t edge = i * k; edge < (i + 1) * k; ++edge) add(edge, plan.indices[edge]);
  for (int64_t at = transpose.offsets[i]; at < transpose.offsets[i + 1]; ++at) {
    add(transpose.edges[at], transpose.edges[at] / k);
  }
  neighbours.flush();

  const float* own = plan.embeddings + i * d;
  const double scale = scales[i];
  const double along =
      sum_in_double(d, [=](int64_t c) { return total[c] * own[c]; }) * scale * scale;
  float* __restrict out = plan.gradient + i * d;
  for (int64_t c = 0; c < d; ++c) out[c] = static_cast<float>(scale * (total[c] - along * own[c]));
}

}  // namespace

void prior_backward(const PriorBackwardPlan& plan, Context& context) {
  const int64_t n = plan.n, d = plan.d, k = plan.k;
  const bool embedded = plan.source == Source::embeddings;
  const Team team{useful_threads(8.0 * n * plan.k * (d + 16), context.threads)};
  double* scales = reserve<double>(context, n);
  float* slopes = embedded ? reserve<float>(context, n * k) : plan.gradient;
  int64_t* offsets = reserve<int64_t>(context, embedded ? n + 1 : 0);
  int64_t* edges = reserve<int64_t>(context, embedded ? n * k : 0);
  const Buffers<double> scratch(context, team.size, larger(d, plan.k));
  if (context.sizing()) return;

  team.run_ranges(n, 16, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t i = begin; i < end; ++i) {
      kept_gradient(plan, i, scratch[worker], slopes + i * k);
      if (embedded) scales[i] = inverse_norm(plan.embeddings + i * d, d);
    }
  });
  if (!embedded) return;
  const Transpose transpose = transpose_graph(plan.indices, n, k, offsets, edges);
  team.run_ranges(n, 8, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t i = begin; i < end; ++i)
      embedding_gradient(plan, i, slopes, transpose, scales, scratch[worker]);
  });
}

}  // namespace fastmlr::FASTMLR_ISA
