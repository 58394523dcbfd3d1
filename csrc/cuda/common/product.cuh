// A block's square tile of a matrix product: each thread's share, and how the operands arrive.
#pragma once

#include "cuda/common/load.cuh"

namespace fastmlr::gpu {

// Large tiles reuse their operands more; small ones spread a small problem over more of the card.
constexpr int kLarge = 64, kSmall = 32;
constexpr int kDepth = 32;    // of one step of a product
constexpr int kResident = 3;  // blocks on one multiprocessor of an H100

// A thread's share of a tile. Each warp has a quarter, laid out as `mma` leaves it.
template <int kSize>
struct Patch {
  static constexpr int kRows = kSize / 16, kColumns = kSize / 8;
  float at[kRows][kColumns] = {};

  static FASTMLR_DEVICE int top() { return warp_number() / 2 * (kSize / 2); }
  static FASTMLR_DEVICE int left() { return warp_number() % 2 * (kSize / 2); }
  static FASTMLR_DEVICE int row(int r) { return top() + lane_number() / 4 + 8 * r; }
  static FASTMLR_DEVICE int column(int c) {
    return left() + lane_number() % 4 * 2 + c / 2 * 8 + c % 2;
  }

  // visit(r, c) for every entry, or for every kStep-th column.
  template <int kStep = 1, typename Visit>
  static FASTMLR_DEVICE void each(Visit visit) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; c += kStep) visit(r, c);
    }
  }

  // visit(r, c, offset) for the entries c and c + 1 of the tile at (i, j), where c is even and
  // lies inside the panel. Entry c + 1 may be in the row's padding.
  template <typename Visit>
  static FASTMLR_DEVICE void each_pair(const Panel& panel, int64_t i, int64_t j, Visit visit) {
    const int rows = count_before(panel.rows, i, kSize);
    const int columns = count_before(panel.columns, j, kSize);
    const int64_t start = (i + row(0)) * panel.stride + j + column(0);
    if (rows == kSize && columns == kSize) {  // most tiles need no bounds
      return each<2>([&](int r, int c) { visit(r, c, start + 8 * r * panel.stride + 4 * c); });
    }
    each<2>([&](int r, int c) {
      if (row(r) < rows && column(c) < columns) visit(r, c, start + 8 * r * panel.stride + 4 * c);
    });
  }

  static FASTMLR_DEVICE Patch read(const Panel& panel, int64_t i, int64_t j) {
    Patch patch;
    each_pair(panel, i, j, [&](int r, int c, int64_t offset) {
      const float2 pair = *reinterpret_cast<const float2*>(panel.data + offset);
      patch.at[r][c] = pair.x;
      patch.at[r][c + 1] = pair.y;
    });
    return patch;
  }

  // `data` is laid out like `shape`.
  FASTMLR_DEVICE void write(float* data, const Panel& shape, int64_t i, int64_t j) const {
    each_pair(shape, i, j, [&](int r, int c, int64_t offset) {
      *reinterpret_cast<float2*>(data + offset) = float2{at[r][c], at[r][c + 1]};
    });
  }
};

// Which axis of an operand a product sums over.
enum class Over { columns, rows };

// One step of one operand in shared memory. The padding spreads its rows over the banks.
template <int kSize, Over kOver>
struct Operand {
  static constexpr int kStride = (kOver == Over::columns ? kDepth : kSize) + 4;
  float* data;

  FASTMLR_DEVICE void load(const Panel& source, int64_t start, int64_t depth) const {
    if constexpr (kOver == Over::columns) {
      copy_tile<kSize, kDepth, kStride>(data, source, start, depth);
    } else {
      copy_tile<kDepth, kSize, kStride>(data, source, depth, start);
    }
  }

  FASTMLR_DEVICE const float& operator()(int index, int depth) const {
    return data[kOver == Over::columns ? index * kStride + depth : depth * kStride + index];
  }
};

// Shared memory in which later steps' operands arrive while the present step is multiplied.
template <int kSize>
struct alignas(16) Pipeline {
  static constexpr int kStages = kSize == kLarge ? 3 : 4;
  float stages[kStages][2][kSize * (kDepth + 4)];

  // load(step, first, second) fills two operands, and use(step, first, second) reads them.
  template <Over kOver, typename Load, typename Use>
  FASTMLR_DEVICE void run(int steps, Load load, Use use) {
    using Stage = Operand<kSize, kOver>;
    int filling = 0;
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      if (step >= 0) {
        await_copies<kStages - 2>();
        __syncthreads();  // this step has arrived, and the last one's stage is free
      }
      const int ahead = step + kStages - 1;
      if (ahead < steps) load(ahead, Stage{stages[filling][0]}, Stage{stages[filling][1]});
      commit_copies();
      filling = filling + 1 == kStages ? 0 : filling + 1;  // the oldest stage: this step's
      if (step >= 0) use(step, Stage{stages[filling][0]}, Stage{stages[filling][1]});
    }
    __syncthreads();
  }

  // use(a, b) for each step from `begin` to `end` of a's tile at i and b's tile at j.
  template <Over kOver, typename Use>
  FASTMLR_DEVICE void stream(const Panel& a, int64_t i, const Panel& b, int64_t j, int64_t begin,
                             int64_t end, Use use) {
    run<kOver>(
        static_cast<int>(end - begin),
        [&](int step, auto first, auto second) {
          first.load(a, i, (begin + step) * kDepth);
          second.load(b, j, (begin + step) * kDepth);
        },
        [&](int, auto first, auto second) { use(first, second); });
  }
};

}  // namespace fastmlr::gpu
