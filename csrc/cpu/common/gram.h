// The Gram matrix of a few long rows. They have too few blocks for the threads to share, so the
// threads share their columns, and take these in chunks that stay in the cache.
#pragma once

#include "cpu/common/rows.h"
#include "cpu/common/schedule.h"
#include "cpu/common/tile.h"

namespace fastmlr::FASTMLR_ISA {

class ShortGram {
 public:
  static constexpr int64_t kMostRows = 1024, kChunk = 256;

  // Whether this beats cutting n rows of length m into blocks. Several hundred rows have blocks for
  // many threads, so they qualify only if each thread gets as many columns.
  static bool suits(int64_t n, int64_t m, int threads) {
    return n <= kMostRows && m >= larger(3 * n, kChunk) && (n <= 256 || m >= n * threads);
  }

  ShortGram(Context& context, int64_t n, int64_t m, int workers)
      : n_(n),
        m_(m),
        stride_(padded_stride(n)),
        sums_(context, workers, n * stride_),
        chunks_(context, workers, n * padded_stride(kChunk)),
        transposes_(context, workers, n > kMostForDots ? kChunk * stride_ : 0) {}

  // Calls body(left, columns, chunk, part) for every chunk of columns. `chunk` is [n, kChunk], for
  // `body` to use. A part is a fixed run of chunks, and parts are numbered as the team's workers.
  template <typename Body>
  void for_each_chunk(Team team, const Body& body) const {
    const int64_t parts = count_parts(team);
    team.run(parts, [&](int64_t part, int) {
      const int64_t end = first_column(part + 1, parts);
      const Tile chunk{chunks_[team.first + part], padded_stride(kChunk)};
      for (int64_t left = first_column(part, parts); left < end; left += kChunk) {
        body(left, smaller(kChunk, end - left), chunk, team.first + part);
      }
    });
  }

  // The upper triangle of X Xᵀ, where fill(left, columns, chunk) writes those columns of X. An
  // element's bits depend on its two rows, and not on where they lie.
  template <typename Fill>
  Tile upper(Team team, const Fill& fill) const {
    const int64_t parts = count_parts(team);
    for_each_chunk(team, [&](int64_t left, int64_t columns, Tile chunk, int64_t part) {
      fill(left, columns, chunk);
      const bool first = left == first_column(part - team.first, parts);
      add_chunk(chunk, columns, part, first ? Into::overwrite : Into::add);
    });
    const Tile gram{sums_[team.first], stride_};
    for (int64_t part = 1; part < parts; ++part) {
      add_upper({sums_[team.first + part], stride_}, n_, gram);
    }
    return gram;
  }

 private:
  static constexpr int64_t kMostForDots = 2 * kLanes;  // more rows repay their transposition

  // Each part has a Gram matrix of its own. Together they are at most twice the size of X.
  int64_t count_parts(Team team) const { return smaller(team.size, m_ / larger(64, n_ / 2)); }

  int64_t first_column(int64_t part, int64_t parts) const {
    return smaller(m_, ceil_div(m_, 16) * part / parts * 16);
  }

  void add_chunk(Tile chunk, int64_t columns, int64_t part, Into into) const {
    const Tile sums{sums_[part], stride_};
    if (n_ > kMostForDots) {
      const Tile transpose{transposes_[part], stride_};
      pack(transposed(chunk), columns, n_, transpose);
      return multiply_upper(chunk, transpose, n_, columns, sums, into);
    }
    if (into == Into::overwrite) std::memset(sums.data, 0, n_ * stride_ * sizeof(float));
    for (int64_t i = 0; i < n_; ++i) {
      for (int64_t j = i; j < n_; ++j) sums.row(i)[j] += dot(chunk.row(i), chunk.row(j), columns);
    }
  }

  int64_t n_, m_, stride_;
  Buffers<float> sums_, chunks_, transposes_;
};

}  // namespace fastmlr::FASTMLR_ISA
