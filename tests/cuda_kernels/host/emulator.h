// A GPU for tests: one block at a time, with a fiber for each of its threads.
//
// The emulator's own two source files are never built with a sanitizer. ThreadSanitizer is told of
// the fibers and of the block's barriers, and of nothing else: as on hardware, a shuffle or an mma
// orders no access to memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// Mirrored by emulation.py.
struct Controls {
  int reverse_blocks;
  int skipped_line;  // the __syncthreads on this line of the file that ends so does nothing
  const char* skipped_file;
  int failing_call;  // counted from 1
  int calls;         // to the runtime
  int device;
  int launches;
  struct Launch {
    unsigned blocks, shared_bytes;
    void* stream;
  } log[4];  // of the first launches
};

extern "C" __attribute__((visibility("default"))) Controls emulator_controls;

struct Index {
  unsigned x;
};

extern Index thread_index, block_index;
extern void* shared;
extern size_t shared_bytes;

// These stand for the runtime's calls, and return whether they succeeded.
bool set_device(int device);
bool allow_shared(const void* kernel, size_t bytes);
bool launch(const void* kernel, void (*body)(const void*), const void* closure, unsigned blocks,
            unsigned threads, size_t bytes, void* stream);

[[noreturn]] void trap(const char* reason);

void barrier(const char* file, int line);
bool barrier_or(bool vote, int line);

// Once the warp's 32 lanes have each given their operands, calls `instruction` on them all.
void in_lockstep(void (*instruction)(void* const* lanes), void* operands);

uint64_t shuffle_xor(uint64_t bits, int mask);
void mma(float* d, const float* a, const float* b, int down, int across);

// The calling thread's asynchronous copies.
struct Copy {
  float* to;
  const float* from;
  int count, size;
};
void start_copy(const Copy& copy);
void commit_copies();
const Copy* next_copy_due(int pending_groups);  // or null

}  // namespace emulator
