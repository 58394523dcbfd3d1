// The instructions that a warp's lanes carry out together.
#include "emulator.h"

namespace emulator {
namespace {

struct Shuffle {
  uint64_t given, received;
  int mask;
};

void run_shuffle(void* const* lanes) {
  for (int lane = 0; lane < 32; ++lane) {
    Shuffle& own = *static_cast<Shuffle*>(lanes[lane]);
    own.received = static_cast<Shuffle*>(lanes[lane ^ own.mask])->given;
  }
}

using Row = float __attribute__((vector_size(32)));
using Bits = int32_t __attribute__((vector_size(32)));
constexpr int32_t kExponent = 0x7f800000, kOne = 0x3f800000;

float to_tf32(float x) {
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, x) & 0xffffe000);
}

// A model of a tensor core's sum: the accumulator and four exact products are each cut off 25 bits
// below the top of the largest, and their sum is rounded toward zero.
Row truncated_sum(const Row (&terms)[5]) {
  Bits top = Bits{} + (30 << 23);  // keeps the scale below finite
  Row plain{};
  for (const Row& term : terms) {
    const Bits exponent = (Bits)term & kExponent;
    top = exponent > top ? exponent : top;
    plain += term;
  }
  const Row unit = (Row)(top - (24 << 23)), scale = (Row)(kOne - (Bits)unit + kOne);
  const Bits finite = top != kExponent;
  Bits sum{};
  for (const Row& term : terms) sum += __builtin_convertvector(finite ? term * scale : 0, Bits);
  const Row rounded = __builtin_convertvector(sum, Row);
  const Bits back = __builtin_convertvector(rounded, Bits);
  const Bits too_far = sum > 0 ? back > sum : back < sum;  // -1 where true
  return finite ? (Row)((Bits)rounded + too_far) * unit : plain;
}

struct Mma {
  float* d;
  const float *a, *b;
  int down, across;
};

// The layouts are written as CuTe's traits for this instruction give them, as column-major
// positions, and so independently of the (row, column) form that the kernels follow.
void run_mma(void* const* lanes) {
  const auto of = [&](int lane) -> const Mma& { return *static_cast<Mma*>(lanes[lane]); };
  for (int tile = 0; tile < of(0).down * of(0).across; ++tile) {
    const int i = tile / of(0).across, j = tile % of(0).across;
    float a[16 * 8];
    Row b[8], d[16];
    const auto d_entry = [&](int lane, int value) -> float& {
      const int at = lane % 4 * 32 + lane / 4 + value % 2 * 16 + value / 2 * 8;
      return reinterpret_cast<float*>(d + at % 16)[at / 16];
    };
    for (int lane = 0; lane < 32; ++lane) {
      for (int value = 0; value < 4; ++value) {
        const int at = lane % 4 * 16 + lane / 4 + value % 2 * 8 + value / 2 * 64;
        a[at] = to_tf32(of(lane).a[4 * i + value]);
        d_entry(lane, value) = of(lane).d[4 * tile + value];
      }
      for (int value = 0; value < 2; ++value) {
        const int at = lane % 4 * 8 + lane / 4 + value * 32;
        b[at / 8][at % 8] = to_tf32(of(lane).b[2 * j + value]);
      }
    }
    for (int k = 0; k < 8; k += 4) {
      for (int row = 0; row < 16; ++row) {
        const auto term = [&](int step) { return a[row + 16 * (k + step)] * b[k + step]; };
        d[row] = truncated_sum({d[row], term(0), term(1), term(2), term(3)});
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int value = 0; value < 4; ++value) of(lane).d[4 * tile + value] = d_entry(lane, value);
    }
  }
}

}  // namespace

uint64_t shuffle_xor(uint64_t bits, int mask) {
  Shuffle operands{bits, 0, mask};
  in_lockstep(run_shuffle, &operands);
  return operands.received;
}

void mma(float* d, const float* a, const float* b, int down, int across) {
  Mma operands{d, a, b, down, across};
  in_lockstep(run_mma, &operands);
}

}  // namespace emulator
