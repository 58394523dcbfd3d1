// The labels of a sampled linear_loss, as fastmlr/ops/linear_loss/sampling.py defines them. The
// size of the result depends on the data, and nothing here gains from vectors, so there is no
// kernel.
#include <algorithm>
#include <vector>

#include "common/call.h"

namespace fastmlr {
namespace {

// Rising and distinct. An index out of range counts as padding; linear_loss then reports it.
std::vector<int64_t> own_labels(const int64_t* positives, int64_t count, int64_t labels) {
  std::vector<int64_t> own;
  own.reserve(count);
  std::copy_if(positives, positives + count, std::back_inserter(own),
               [&](int64_t label) { return 0 <= label && label < labels; });
  std::sort(own.begin(), own.end());
  own.erase(std::unique(own.begin(), own.end()), own.end());
  return own;
}

// `count` rising ranks below `others`: one from each run, turned by the offset in draws[0].
std::vector<int64_t> drawn_ranks(const int64_t* draws, int64_t count, int64_t others) {
  std::vector<int64_t> ranks(count);
  const auto below = [](uint64_t draw, uint64_t end) { return static_cast<int64_t>(draw % end); };
  for (int64_t run = 0, start = 0; run < count; ++run) {
    const int64_t end = (run + 1) * others / count;
    ranks[run] = (start + below(draws[run + 1], end - start) + below(draws[0], others)) % others;
    start = end;
  }
  std::rotate(ranks.begin(), std::min_element(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

// Returns the labels, rising, and their weights.
void sample_labels(const Call& call) {
  const int64_t labels = call.integer("labels", 1, INT32_MAX), listed = call.length("positives");
  const int64_t negatives = call.shape("draws", 1, 1)[0] - 1;
  const std::vector<int64_t> own =
      own_labels(call.array<int64_t>("positives", {listed}), listed, labels);
  const int64_t others = labels - std::ssize(own), drawn = std::min(negatives, others);
  const std::vector<int64_t> ranks =
      drawn_ranks(call.array<int64_t>("draws", {negatives + 1}), drawn, others);

  const int64_t size = std::ssize(own) + drawn;
  int64_t* chosen = call.output<int64_t>({size});
  float* weights = call.output<float>({size});
  // With `passed` own labels below it, the other label of a rank is rank + passed.
  for (int64_t place = 0, passed = 0; place < size; ++place) {
    const int64_t other = place - passed < drawn ? ranks[place - passed] + passed : labels;
    const bool is_own = passed < std::ssize(own) && own[passed] <= other;
    chosen[place] = is_own ? own[passed++] : other;
    weights[place] = is_own ? 1 : static_cast<float>(others) / static_cast<float>(drawn);
  }
}

const Binding binding("sample_labels", {"positives", "labels", "draws"}, sample_labels);

}  // namespace
}  // namespace fastmlr
