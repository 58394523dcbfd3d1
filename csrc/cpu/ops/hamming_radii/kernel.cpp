// The Hamming distance from each bit-packed set to its k-th nearest other set.
//
// |a △ b| = |a| + |b| - 2 |a ∩ b|, and only a's non-zero words can add to the intersection, so a
// pair costs no more popcounts than a has members, however many labels there are.
#include <algorithm>
#include <limits>

#include "cpu/common/graph_indices.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/hamming_radii/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kQueries = 64, kSets = 512;  // the sets' words stay in cache for all the queries
constexpr int32_t kFar = std::numeric_limits<int32_t>::max();

// `heap` is a max-heap of the k smallest distances so far.
void keep_smallest(const int32_t* distances, int64_t count, int32_t* heap, int64_t k) {
  int32_t least = kFar;
  for (int64_t j = 0; j < count; ++j) least = std::min(least, distances[j]);
  for (int64_t j = 0; j < count && least < heap[0]; ++j) {
    if (distances[j] >= heap[0]) continue;
    std::pop_heap(heap, heap + k);
    heap[k - 1] = distances[j];
    std::push_heap(heap, heap + k);
  }
}

// Bit l % 64 of bits[l / 64, i] says that set i has label l. The search streams a word of all sets.
void pack(const RadiiPlan& plan, int64_t words, uint64_t* bits) {
  if (!all_below(plan.offsets, plan.n + 1, plan.member_count + 1) ||
      !all_below(plan.members, plan.member_count, plan.labels)) {
    throw std::invalid_argument("sets has an index outside it");
  }
  std::fill_n(bits, words * plan.n, 0);
  for (int64_t i = 0; i < plan.n; ++i) {
    for (int64_t at = plan.offsets[i], end = plan.offsets[i + 1]; at < end; ++at) {
      const auto label = static_cast<uint64_t>(plan.members[at]);
      bits[label / 64 * plan.n + i] |= uint64_t{1} << label % 64;
    }
  }
}

}  // namespace

void radii(const RadiiPlan& plan, Context& context) {
  const int64_t n = plan.n, words = ceil_div(plan.labels, 64), k = plan.k;
  // Larger sets occupy more words, so each of their pairs costs more.
  const Team team{useful_threads(8.0 * n * (n + plan.member_count / 16), context.threads)};
  uint64_t* bits = reserve<uint64_t>(context, words * n);
  int32_t* sizes = reserve<int32_t>(context, n);
  const Buffers<int32_t> heaps(context, team.size, kQueries * k),
      occupied(context, team.size, kQueries * words);
  if (context.sizing()) return;

  pack(plan, words, bits);
  std::fill_n(sizes, n, 0);
  for (int64_t word = 0; word < words; ++word) {
    for (int64_t i = 0; i < n; ++i) sizes[i] += __builtin_popcountll(bits[word * n + i]);
  }
  team.run_ranges(n, kQueries, [&](int64_t top, int64_t bottom, int worker) {
    int64_t counts[kQueries] = {};  // of each query's non-zero words, which `occupied` lists
    for (int64_t word = 0; word < words; ++word) {
      for (int64_t q = 0; q < bottom - top; ++q) {
        if (bits[word * n + top + q]) occupied[worker][q * words + counts[q]++] = word;
      }
    }
    std::fill_n(heaps[worker], kQueries * k, kFar);
    for (int64_t first = 0; first < n; first += kSets) {
      const int64_t count = smaller(kSets, n - first);
      for (int64_t q = 0, i = top; i < bottom; ++q, ++i) {
        int32_t shared[kSets] = {}, distances[kSets];
        for (int64_t listed = 0; listed < counts[q]; ++listed) {
          const uint64_t* row = bits + occupied[worker][q * words + listed] * n;
          const uint64_t mine = row[i];
#pragma GCC unroll 4
          for (int64_t j = 0; j < count; ++j)
            shared[j] += __builtin_popcountll(mine & row[first + j]);
        }
        for (int64_t j = 0; j < count; ++j)
          distances[j] = sizes[i] + sizes[first + j] - 2 * shared[j];
        if (first <= i && i < first + count) distances[i - first] = kFar;
        keep_smallest(distances, count, heaps[worker] + q * k, k);
      }
    }
    for (int64_t i = top; i < bottom; ++i) plan.radii[i] = heaps[worker][(i - top) * k];
  });
}

}  // namespace fastmlr::FASTMLR_ISA
