// The emulator's scheduler. A warp runs alone from one barrier to the next, which is as far out of
// step as warps can get, and its lanes take turns between the instructions that they share.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

#include "emulator.h"

// Null unless ThreadSanitizer is linked in.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace emulator {

Controls emulator_controls;
Index thread_index, block_index;
void* shared;
size_t shared_bytes;

namespace {

constexpr unsigned kThreads = 128, kHost = kThreads, kCopies = 256, kMaxBlocks = 0x7fffffff;
constexpr size_t kStackBytes = 256 << 10, kDefaultShared = 48 << 10, kMaxShared = 99 << 10;
constexpr unsigned kWithoutSynchronising = 1;
constexpr intptr_t kExit = -1;

struct Fiber {
  void* registers[5];
  void* sanitizer;
  ucontext_t entry;
  bool started;
  intptr_t waiting_at;  // a barrier's line, an instruction's address, or kExit
  unsigned barriers;    // passed in this block
  unsigned copies_started, copies_done, groups;
  struct {
    Copy copy;
    unsigned group;
  } copies[kCopies];
};

Fiber fibers[kThreads + 1];
void* lane_operands[32];
void (*kernel_body)(const void*);
const void* kernel_closure;
// Two of each in turn, so that a thread which is already at the next barrier stays apart.
bool votes[2];
char barrier_clocks[2], start_clock, exit_clock;
std::mutex gpu;
std::set<const void*> kernels_with_more_shared;

Fiber& self() { return fibers[thread_index.x]; }

void release(char& clock) {
  if (__tsan_release) __tsan_release(&clock);
}

void acquire(char& clock) {
  if (__tsan_acquire) __tsan_acquire(&clock);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(fiber.sanitizer, kWithoutSynchronising);
  if (fiber.started) __builtin_longjmp(fiber.registers, 1);
  fiber.started = true;
  setcontext(&fiber.entry);
}

// swapcontext would make a system call each time.
[[gnu::noinline]] void switch_to(unsigned thread) {
  if (__builtin_setjmp(self().registers)) return;
  thread_index.x = thread;
  resume(fibers[thread]);
}

// All of a group of threads must stop at the same place.
void arrive(intptr_t place, unsigned group) {
  self().waiting_at = place;
  if (thread_index.x % group && fibers[thread_index.x - 1].waiting_at != place) {
    trap("threads have diverged at a barrier or a warp instruction");
  }
}

void run_thread() {
  for (;;) {
    acquire(start_clock);
    self().barriers = 0;
    kernel_body(kernel_closure);
    if (self().copies_done != self().copies_started) trap("a copy was never awaited");
    release(exit_clock);
    arrive(kExit, kThreads);
    switch_to(thread_index.x + 1);
  }
}

void create_fibers() {
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    Fiber& fiber = fibers[thread];
    getcontext(&fiber.entry);
    fiber.entry.uc_stack.ss_sp =
        mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    // Stacks of different lengths keep their tops out of the same cache sets.
    fiber.entry.uc_stack.ss_size = kStackBytes - 320 * thread;
    makecontext(&fiber.entry, run_thread, 0);
    if (__tsan_create_fiber) fiber.sanitizer = __tsan_create_fiber(0);
  }
  fibers[kHost].started = true;
}

bool call_succeeds() { return ++emulator_controls.calls != emulator_controls.failing_call; }

}  // namespace

void trap(const char* reason) {
  std::fprintf(stderr, "block %u, thread %u: %s\n", block_index.x, thread_index.x, reason);
  std::abort();
}

bool set_device(int device) {
  const std::lock_guard lock(gpu);
  emulator_controls.device = device;
  return call_succeeds();
}

bool allow_shared(const void* kernel, size_t bytes) {
  const std::lock_guard lock(gpu);
  kernels_with_more_shared.insert(kernel);
  return call_succeeds() && bytes <= kMaxShared;
}

bool launch(const void* kernel, void (*body)(const void*), const void* closure, unsigned blocks,
            unsigned threads, size_t bytes, void* stream) {
  const std::lock_guard lock(gpu);
  Controls& controls = emulator_controls;
  const size_t allowed = kernels_with_more_shared.count(kernel) ? kMaxShared : kDefaultShared;
  if (!call_succeeds() || blocks == 0 || blocks > kMaxBlocks || bytes > allowed) return false;
  if (threads != kThreads) trap("only blocks of 128 threads are emulated");
  if (controls.launches < 4) {
    controls.log[controls.launches++] = {blocks, static_cast<unsigned>(bytes), stream};
  }

  if (!fibers[kHost].started) create_fibers();
  if (__tsan_get_current_fiber) fibers[kHost].sanitizer = __tsan_get_current_fiber();
  kernel_body = body;
  kernel_closure = closure;
  shared = std::malloc(shared_bytes = bytes);
  for (unsigned block = 0; block < blocks; ++block) {
    block_index.x = controls.reverse_blocks ? blocks - 1 - block : block;
    std::memset(shared, 0xff, bytes);  // NaN
    release(start_clock);
    thread_index.x = kHost;
    switch_to(0);
    acquire(exit_clock);
  }
  std::free(shared);
  return true;
}

bool barrier_or(bool vote, int line) {
  const unsigned turn = self().barriers++ % 2;
  votes[turn] = vote || (thread_index.x > 0 && votes[turn]);
  release(barrier_clocks[turn]);
  arrive(line, kThreads);
  switch_to((thread_index.x + 1) % kThreads);
  acquire(barrier_clocks[turn]);
  return votes[turn];
}

void barrier(const char* file, int line) {
  const Controls& controls = emulator_controls;
  if (line != controls.skipped_line || !std::strstr(file, controls.skipped_file)) {
    barrier_or(false, line);
  }
}

void in_lockstep(void (*instruction)(void* const* lanes), void* operands) {
  const unsigned lane = thread_index.x % 32;
  arrive(reinterpret_cast<intptr_t>(instruction), 32);
  lane_operands[lane] = operands;
  if (lane == 31) instruction(lane_operands);
  switch_to(thread_index.x - lane + (lane + 1) % 32);
}

void start_copy(const Copy& copy) {
  Fiber& fiber = self();
  if (fiber.copies_started - fiber.copies_done == kCopies) trap("too many copies in flight");
  fiber.copies[fiber.copies_started++ % kCopies] = {copy, fiber.groups};
}

void commit_copies() { ++self().groups; }

const Copy* next_copy_due(int pending_groups) {
  Fiber& fiber = self();
  const auto& oldest = fiber.copies[fiber.copies_done % kCopies];
  const int age = static_cast<int>(fiber.groups - oldest.group);
  if (fiber.copies_done == fiber.copies_started || age <= pending_groups) return nullptr;
  ++fiber.copies_done;
  return &oldest.copy;
}

}  // namespace emulator
