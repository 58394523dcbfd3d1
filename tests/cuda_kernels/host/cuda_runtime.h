// As much of CUDA C++ and its runtime as the kernels use, for a host compiler.
#pragma once

#include <math.h>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define __syncthreads() emulator::barrier(__FILE__, __LINE__)
#define __syncthreads_or(vote) emulator::barrier_or(vote, __LINE__)

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

template <typename T>
T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  if (lanes != 0xffffffff) emulator::trap("only whole warps shuffle");
  const auto bits = __builtin_bit_cast(uint64_t, static_cast<double>(value));
  return static_cast<T>(__builtin_bit_cast(double, emulator::shuffle_xor(bits, mask)));
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}

inline float4 __ldcg(const float4* address) { return *address; }
inline void __threadfence() {}  // blocks run one after another
inline int __ffs(unsigned bits) { return __builtin_ffs(static_cast<int>(bits)); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }

// Wrong by about the 2 units in the last place that CUDA allows it.
inline float rsqrtf(float x) { return (1 + 0x1p-23f) / sqrtf(x); }

inline unsigned atomicAdd(unsigned* address, unsigned value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

inline unsigned atomicOr(unsigned* address, unsigned value) {
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct Stream*;

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

struct cudaLaunchConfig_t {
  dim3 gridDim = dim3(), blockDim = dim3();
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline cudaError_t status(bool success) { return success ? cudaSuccess : cudaErrorInvalidValue; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaSetDevice(int device) { return status(emulator::set_device(device)); }

template <typename Plan>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Plan), cudaFuncAttribute, int bytes) {
  return status(emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes));
}

template <typename Plan>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Plan),
                               const Plan& plan) {
  const auto call = [&] { kernel(plan); };
  const auto body = [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); };
  return status(emulator::launch(reinterpret_cast<const void*>(kernel), body, &call,
                                 config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes,
                                 config->stream));
}
