// The host's side of a kernel: its workspace, its grid and its checked launch.
#pragma once

#include <stdexcept>
#include <string>

#include "cuda/common/block.cuh"
#include "cuda/common/context.h"

namespace fastmlr::gpu {

constexpr int64_t kMaxBlocks = 0x7fffffff;
constexpr size_t kDefaultShared = 48 << 10;
constexpr size_t kMaxShared = 99 << 10;  // sm_86 and sm_89 have the least

// The next `count` elements of the workspace.
template <typename T>
T* reserve(Context& context, int64_t count) {
  const int64_t start = context.bytes;
  context.bytes += 256 * ceil_div(count * static_cast<int64_t>(sizeof(T)), 256);
  return context.workspace ? reinterpret_cast<T*>(context.workspace + start) : nullptr;
}

// Rows in the workspace start on multiples of 16 bytes.
inline int64_t aligned_stride(int64_t columns) { return 4 * ceil_div(columns, 4); }

// Into how many blocks, up to `most`, to cut each of `tasks` loops of `steps` steps, when
// `resident` blocks run at a time and each costs `overhead` steps more.
inline int64_t best_split(int64_t tasks, int64_t steps, int64_t overhead, int64_t resident,
                          int64_t most) {
  const auto time = [&](int64_t split) {
    return ceil_div(tasks * split, resident) * (ceil_div(steps, split) + overhead);
  };
  int64_t best = 1;
  // Past a few waves, a partly empty last one no longer matters.
  most = smaller(smaller(most, steps), 8 * resident / tasks);
  for (int64_t split = 2; split <= most; ++split) {
    if (time(split) < time(best)) best = split;
  }
  return best;
}

[[noreturn]] inline void fail(const char* kernel, const char* reason) {
  throw std::runtime_error(std::string("could not launch the CUDA kernel ") + kernel + ": " +
                           reason);
}

// Shared is the layout of the kernel's shared memory.
template <typename Shared, typename Plan>
void launch(const char* name, void (*kernel)(Plan), int64_t blocks, const Plan& plan,
            const Context& context) {
  static_assert(sizeof(Shared) <= kMaxShared, "shared memory must fit every card from sm_80 on");
  const auto check = [&](cudaError_t status) {
    if (status != cudaSuccess) fail(name, cudaGetErrorString(status));
  };
  if (blocks > kMaxBlocks) fail(name, "it needs 2^31 blocks or more; split the batch");
  // This module has its own copy of the runtime, and a new thread has no current device.
  check(cudaSetDevice(context.device));
  if (sizeof(Shared) > kDefaultShared) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(sizeof(Shared))));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = sizeof(Shared);
  config.stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernelEx(&config, kernel, plan));
}

}  // namespace fastmlr::gpu
