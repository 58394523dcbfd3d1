// The co-occurrence prior, a few rows of YᵀY at a time.
//
// Label i's similarities are its counts over one denominator, which changes neither their order
// nor their shares. So the counts are ranked and weighed as they are.
#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "cpu/common/graph_indices.h"
#include "cpu/common/schedule.h"
#include "cpu/common/tile.h"
#include "cpu/ops/cooccurrence_prior/plan.h"
#include "cpu/ops/topk_prior/weights.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

// Turns each label's counts into its row of the graph.
class RowWriter {
 public:
  RowWriter(const CooccurrencePlan& plan, int workers, Context& context)
      : plan_(plan),
        keys_(context, workers, plan.n + 1),
        kept_(context, workers, plan.k),
        weights_(context, workers, round_up(plan.k, kLanes)) {}

  // Room for the labels that occur with one label, and for one more.
  uint64_t* candidates(int worker) const { return keys_[worker]; }

  // `found` candidates have `counts` [n] above 0. Label i is not among them.
  void write(int64_t i, const int32_t* counts, int64_t found, int worker) const {
    const int64_t k = plan_.k, chosen = smaller(found, k - 1);
    uint64_t* keys = keys_[worker];  // higher counts first, then lower labels
    for (int64_t at = 0; at < found; ++at) {
      keys[at] = static_cast<uint64_t>(counts[keys[at]]) << 32 | static_cast<uint32_t>(~keys[at]);
    }
    std::nth_element(keys, keys + chosen, keys + found, std::greater<>());
    std::sort(keys, keys + chosen, std::greater<>());
    int64_t* indices = plan_.indices + i * k;
    float* kept = kept_[worker];
    std::fill_n(kept, k, 0.0f);
    indices[0] = i;
    for (int64_t at = 0; at < chosen; ++at) {
      indices[at + 1] = static_cast<uint32_t>(~keys[at]);
      kept[at + 1] = static_cast<float>(keys[at] >> 32);
    }
    for (int64_t slot = chosen + 1, label = 0; slot < k; ++label) {  // the ties at 0
      if (label != i && counts[label] == 0) indices[slot++] = label;
    }
    weigh_row(kept, k, plan_.weights, weights_[worker]);
    std::copy_n(weights_[worker], k, plan_.values + i * k);
  }

 private:
  const CooccurrencePlan& plan_;
  Buffers<uint64_t> keys_;
  Buffers<float> kept_;
  Buffers<double> weights_;
};

// Each of a label's rows adds 1 for each of its own labels.
void count_listed(const CooccurrencePlan& plan, Context& context) {
  const int64_t n = plan.n, positives = plan.positives;
  const int64_t *rows = plan.positive_rows, *labels = plan.positive_labels;
  const Team team{useful_threads(200.0 * (positives + n * plan.k), context.threads)};
  struct Span {
    int64_t begin, end;  // of one row's positives
  };
  int64_t* offsets = reserve<int64_t>(context, n + 1);
  Span* spans = reserve<Span>(context, positives);
  const Buffers<int32_t> counters(context, team.size, n);
  const RowWriter writer(plan, team.size, context);
  if (context.sizing()) return;

  if (!all_below(labels, positives, n)) throw std::invalid_argument("Y has a label outside it");
  std::fill_n(offsets, n + 1, 0);
  for (int64_t at = 0; at < positives; ++at) ++offsets[labels[at]];
  std::partial_sum(offsets, offsets + n + 1, offsets);
  for (int64_t begin = 0, end = 0; begin < positives; begin = end) {
    while (end < positives && rows[end] == rows[begin]) ++end;
    for (int64_t at = begin; at < end; ++at) spans[--offsets[labels[at]]] = {begin, end};
  }
  for (int worker = 0; worker < team.size; ++worker) std::fill_n(counters[worker], n, 0);

  team.run(n, [&](int64_t i, int worker) {
    int32_t* counts = counters[worker];
    uint64_t* candidates = writer.candidates(worker);
    int64_t found = 0;
    counts[i] = 1;  // so never a candidate
    for (int64_t span = offsets[i]; span < offsets[i + 1]; ++span) {
      prefetch(labels, spans[smaller(span + 8, positives - 1)].begin, 1);
      for (int64_t at = spans[span].begin; at < spans[span].end; ++at) {
        candidates[found] = labels[at];
        found += counts[labels[at]]++ == 0;
      }
    }
    writer.write(i, counts, found, worker);
    counts[i] = 0;
    for (int64_t at = 0; at < found; ++at) counts[static_cast<uint32_t>(~candidates[at])] = 0;
  });
}

// One bit for each entry of Y, a vector's worth to a word. Returns whether all were 0 or 1.
bool pack_bits(Matrix labels, int64_t rows, int64_t n, uint16_t* bits) {
  constexpr int64_t kRows = 16, kColumns = 256;
  alignas(64) float buffer[kRows * kColumns];
  const int64_t words = ceil_div(n, kLanes);
  Mask valid = ~Mask{};
  for (int64_t top = 0; top < rows; top += kRows) {
    for (int64_t left = 0; left < n; left += kColumns) {
      const int64_t height = smaller(kRows, rows - top), width = smaller(kColumns, n - left);
      const Tile tile{buffer, kColumns};
      pack(shifted(labels, 0, top, left), height, width, tile);
      for (int64_t row = 0; row < height; ++row) {
        for (int64_t c = 0; c < width; c += kLanes) {
          const Vec entries = load(tile.row(row) + c);
          valid &= (entries == 0) | (entries == 1);
          bits[(top + row) * words + (left + c) / kLanes] = to_bits(entries == 1);
        }
      }
    }
  }
  return !to_bits(~valid);
}

// A task counts for the labels of one word: each of their rows adds all its bits, in vectors.
void count_dense(const CooccurrencePlan& plan, Context& context) {
  const int64_t n = plan.n, words = ceil_div(n, kLanes), stride = padded_stride(n);
  const Team team{useful_threads(8.0 * (plan.rows + n + 25 * plan.k) * n, context.threads)};
  uint16_t* bits = reserve<uint16_t>(context, plan.rows * words);
  const Buffers<int32_t> counters(context, team.size, kLanes * stride);
  const RowWriter writer(plan, team.size, context);
  if (context.sizing()) return;

  std::atomic<bool> valid = true;
  team.run_ranges(plan.rows, 64, [&](int64_t top, int64_t bottom, int) {
    if (!pack_bits(shifted(plan.labels, 0, top, 0), bottom - top, n, bits + top * words)) {
      valid = false;
    }
  });
  if (!valid)
    throw std::invalid_argument(
        "Y must hold only 0 and 1, got another number; pass Y > 0 or Y == 1");

  const Mask lane_bits = (Mask{} + 1) << lane_numbers();
  team.run(words, [&](int64_t word, int worker) {
    std::fill_n(counters[worker], kLanes * stride, 0);
    for (int64_t row = 0; row < plan.rows; ++row) {
      const uint16_t* own = bits + row * words;
      for (uint32_t present = own[word]; present; present &= present - 1) {
        Mask* counts = reinterpret_cast<Mask*>(counters[worker] + __builtin_ctz(present) * stride);
        for (int64_t w = 0; w < words; ++w) counts[w] -= (lane_bits & int32_t{own[w]}) != 0;
      }
    }
    for (int64_t i = word * kLanes; i < smaller(n, (word + 1) * kLanes); ++i) {
      const int32_t* counts = counters[worker] + i % kLanes * stride;
      uint64_t* candidates = writer.candidates(worker);
      int64_t found = 0;
      for (int64_t label = 0; label < n; ++label) {
        candidates[found] = label;
        found += counts[label] != 0 && label != i;
      }
      writer.write(i, counts, found, worker);
    }
  });
}

}  // namespace

void cooccurrence_prior(const CooccurrencePlan& plan, Context& context) {
  (plan.form == LabelForm::dense ? count_dense : count_listed)(plan, context);
}

}  // namespace fastmlr::FASTMLR_ISA
