// Stands in for csrc/cuda/common/ptx.cuh, by coming first on the include path.
#pragma once

#include <cuda_runtime.h>

namespace fastmlr::gpu {

template <typename Layout>
Layout& shared_memory() {
  if (sizeof(Layout) > emulator::shared_bytes) emulator::trap("too little shared memory");
  return *static_cast<Layout*>(emulator::shared);
}

inline float from_float16(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

inline uint32_t pack_float16(float first, float second) {
  const auto bits = [](float x) { return __builtin_bit_cast(uint16_t, static_cast<_Float16>(x)); };
  return bits(first) | uint32_t{bits(second)} << 16;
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

template <bool kTransposed>
[[gnu::noinline]] void load_square(uint32_t (&x)[4], const float* corner, int stride) {
  if (reinterpret_cast<uintptr_t>(corner) % 16 || stride % 4) emulator::trap("a misaligned row");
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int q = 0; q < 4; ++q) {
    const float* const quarter = corner + q % 2 * 8 * stride + q / 2 * 4;
    const auto half = [&](int row, int column) {
      return __float_as_uint(quarter[row * stride + column / 2]) >> column % 2 * 16 & 0xffff;
    };
    x[q] = kTransposed ? half(2 * t, g) | half(2 * t + 1, g) << 16
                       : __float_as_uint(quarter[g * stride + t]);
  }
}

// The even depths, and then the odd ones. TF32 holds every float16.
template <int kDown, int kAcross>
[[gnu::noinline]] void mma_float16(float (&d)[kDown][kAcross][4], const uint32_t (&a)[kDown][4],
                                   const uint32_t (&b)[kAcross][2]) {
  for (int shift = 0; shift < 32; shift += 16) {
    float left[kDown][4], right[kAcross][2];
    for (int e = 0; e < 4 * kDown; ++e) left[e / 4][e % 4] = from_float16(a[e / 4][e % 4] >> shift);
    for (int e = 0; e < 2 * kAcross; ++e) {
      right[e / 2][e % 2] = from_float16(b[e / 2][e % 2] >> shift);
    }
    emulator::mma(d[0][0], left[0], right[0], kDown, kAcross);
  }
}

}  // namespace fastmlr::gpu
