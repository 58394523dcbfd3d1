// Threads and workspace. Every task owns what it writes, so the order in which threads take
// tasks never changes a bit of the result.
#pragma once

#include <atomic>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include "cpu/common/kernel.h"
#include "cpu/common/simd.h"

namespace fastmlr::FASTMLR_ISA {

// `copies` arrays of equal length in the workspace, one per thread or per problem in flight.
template <typename T>
class Buffers {
 public:
  Buffers(Context& context, int64_t copies, int64_t length)
      : stride_(round_up(length * sizeof(T), kLine) + kLine) {
    if (!context.sizing()) {
      first_ = context.workspace + context.bytes;
      first_ += -reinterpret_cast<uintptr_t>(first_) % kLine;
#if defined(__SANITIZE_ADDRESS__)
      for (int64_t copy = 0; copy < copies; ++copy) {
        ASAN_POISON_MEMORY_REGION((*this)[copy] + length, stride_ - length * sizeof(T));
      }
#endif
    }
    context.bytes += copies * stride_ + kLine;
  }

  T* operator[](int64_t copy) const { return reinterpret_cast<T*>(first_ + copy * stride_); }

 private:
  static constexpr int64_t kLine = 64;
  int64_t stride_;
  char* first_ = nullptr;
};

template <typename T>
T* reserve(Context& context, int64_t length) {
  return Buffers<T>(context, 1, length)[0];
}

// The threads worth waking for `work` multiply-adds.
inline int useful_threads(double work, int available) {
  constexpr double kGrain = 2e5;
  return work >= kGrain * available ? available : static_cast<int>(larger(1, work / kGrain));
}

// Workers first to first + size - 1.
struct Team {
  int size;
  int first = 0;

  // Calls body(task, worker) for each task in [0, count).
  template <typename Body>
  void run(int64_t count, const Body& body) const {
    share_out(count, &body, [](const void* erased, int64_t begin, int64_t end, int worker) {
      for (int64_t task = begin; task < end; ++task)
        (*static_cast<const Body*>(erased))(task, worker);
    });
  }

  // Calls body(begin, end, worker) for consecutive ranges of `step` that cover [0, count).
  template <typename Body>
  void run_ranges(int64_t count, int64_t step, const Body& body) const {
    run(ceil_div(count, step), [&](int64_t task, int worker) {
      body(task * step, smaller(count, (task + 1) * step), worker);
    });
  }

  // What `run` does, compiled once and not for each body.
  using Tasks = void (*)(const void* body, int64_t begin, int64_t end, int worker);
  void share_out(int64_t count, const void* body, Tasks tasks) const;
};

// Independent problems of one size: a thread for each, or all threads on one after another.
struct Batch {
  Batch(int64_t count, double work_each, int available)
      : count(count), team_size(useful_threads(work_each, available)) {
    const int outer =
        static_cast<int>(smaller(count, useful_threads(count * work_each, available)));
    const double outer_speed_up = static_cast<double>(count) / ceil_div(count, outer);
    if (outer > 1 && outer_speed_up >= 0.8 * team_size) slots = outer, team_size = 1;
  }

  int64_t count;
  int team_size, slots = 1;

  int workers() const { return slots * team_size; }

  // Calls body(problem, slot, team); no two problems in flight share a slot.
  template <typename Body>
  void run(const Body& body) const {
    Team{slots}.run(count,
                    [&](int64_t problem, int slot) { body(problem, slot, Team{team_size, slot}); });
  }
};

}  // namespace fastmlr::FASTMLR_ISA
