// Stands in for csrc/cuda/common/ptx.cuh, by coming first on the include path.
#pragma once

#include <cuda_runtime.h>

namespace fastmlr::gpu {

template <typename Layout>
Layout& shared_memory() {
  if (sizeof(Layout) > emulator::shared_bytes) emulator::trap("too little shared memory");
  return *static_cast<Layout*>(emulator::shared);
}

inline float from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  const float size = exponent < 31 ? finite : fraction ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

// A copy may land at any time until it is awaited. So it spoils its target at once, and delivers
// at the last moment.
template <int kFloats>
[[gnu::noinline]] void copy_async(float* to, const float* from, int count) {
  const auto addresses = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
  if (addresses % (4 * kFloats) || count < 0 || count > kFloats) emulator::trap("a bad copy");
  static_cast<void>(*static_cast<const volatile float*>(from));  // valid even if count is 0
  for (int k = 0; k < kFloats; ++k) to[k] = NAN;
  emulator::start_copy({to, from, count, kFloats});
}

using emulator::commit_copies;

template <int kPending>
[[gnu::noinline]] void await_copies() {
  while (const emulator::Copy* copy = emulator::next_copy_due(kPending)) {
    for (int k = 0; k < copy->size; ++k) copy->to[k] = k < copy->count ? copy->from[k] : 0;
  }
}

template <int kDown, int kAcross>
void mma(float (&d)[kDown][kAcross][4], const float (&a)[kDown][4], const float (&b)[kAcross][2]) {
  emulator::mma(d[0][0], a[0], b[0], kDown, kAcross);
}

}  // namespace fastmlr::gpu
