#include "cpu/common/schedule.h"

namespace fastmlr::FASTMLR_ISA {

void Team::share_out(int64_t count, const void* body, Tasks tasks) const {
  // A lone thread stays out of OpenMP, whose pool does not survive a fork.
  if (size <= 1 || count <= 1 || !openmp.parallel) return tasks(body, 0, count, first);

  // Each thread starts on its own share of the tasks, whose data its cache may hold from the step
  // before, and then helps with the others'.
  constexpr int kMostShares = 32;
  struct alignas(64) Share {
    std::atomic<int64_t> next;
  } shares[kMostShares];
  const int share_count = static_cast<int>(smaller(size, kMostShares));
  const int64_t step = ceil_div(count, 32 * size);
  for (int share = 0; share < share_count; ++share) {
    shares[share].next.store(count * share / share_count, std::memory_order_relaxed);
  }
  auto work = [&] {
    for (int turn = 0, thread = openmp.thread_number(); turn < share_count; ++turn) {
      const int share = (thread + turn) % share_count;
      const int64_t last = count * (share + 1) / share_count;
      while (shares[share].next < last) {
        const int64_t task = shares[share].next.fetch_add(step);
        tasks(body, task, smaller(last, task + step), first + thread);
      }
    }
  };
  openmp.parallel([](void* erased) { (*static_cast<decltype(work)*>(erased))(); }, &work, size, 0);
}

}  // namespace fastmlr::FASTMLR_ISA
