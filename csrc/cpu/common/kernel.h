// What a binding and a kernel both see. In a plan, plain pointers are contiguous and row-major.
#pragma once

#include <cstdint>

#include "common/matrix.h"

namespace fastmlr {

// Kernels never allocate. Each is called twice: first only to add up the bytes that it needs.
enum class Phase { sizing, running };

struct Context {
  Phase phase;
  int threads;
  int64_t cache_bytes;  // of one core's L2 cache: what a kernel's blocks are sized for
  char* workspace = nullptr;
  int64_t bytes = 0;

  bool sizing() const { return phase == Phase::sizing; }
};

// The OpenMP runtime that torch has loaded, or nulls. Linking one of our own would start a second
// pool of threads, which competes with torch's for the cores, and which macOS refuses to load.
struct OpenMP {
  void (*parallel)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int (*thread_number)();
};
extern OpenMP openmp;

enum class Gradient { skipped, wanted };

enum class InstructionSet { baseline, avx2, avx512 };

// A kernel's builds, in the order of `InstructionSet`.
template <typename Plan>
struct Kernel {
  void (*builds[3])(const Plan&, Context&);
};

}  // namespace fastmlr

// Declares `void name(const Plan&, Context&)` in each instruction set's namespace, and gathers
// them as `name_kernel`.
#define FASTMLR_KERNEL(name, Plan)  \
  namespace baseline {              \
  void name(const Plan&, Context&); \
  }                                 \
  namespace avx2 {                  \
  void name(const Plan&, Context&); \
  }                                 \
  namespace avx512 {                \
  void name(const Plan&, Context&); \
  }                                 \
  inline constexpr Kernel<Plan> name##_kernel { FASTMLR_BUILDS(name) }

#if defined(FASTMLR_X86)
#define FASTMLR_BUILDS(name) {baseline::name, avx2::name, avx512::name}
#else
#define FASTMLR_BUILDS(name) {baseline::name}
#endif
