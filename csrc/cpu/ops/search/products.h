// A strip of queries times a panel of rows, in floats or in bytes.
#pragma once

#include "cpu/ops/search/panels.h"

namespace fastmlr::FASTMLR_ISA {

// Each product has `add(sums, rows, query)`, for one word of each lane's row and one of a query.
// With bytes, those of `rows` are unsigned and those of `query` signed, and every product gives
// the same integers.

struct FloatProduct {
  static constexpr bool kBytes = false, kInRuns = false;
  static FASTMLR_INLINE Vec add(Vec sums, Vec rows, Vec query) { return sums + rows * query; }
};

// What vpdpbusd does, for any processor.
struct PortableProduct {
  static constexpr bool kBytes = true, kInRuns = false;
  static FASTMLR_INLINE Words add(Words sums, Words rows, Words query) {
    for (int shift = 0; shift < 32; shift += 8) {
      sums += (rows >> shift & 0xff) * (Words)((Mask)(query << (24 - shift)) >> 24);
    }
    return sums;
  }
};

#if (FASTMLR_LANES == 16 && defined(__AVX512BW__)) || (FASTMLR_LANES == 8 && defined(__AVX2__))
#define FASTMLR_BYTE_PRODUCTS

// These are written in assembly so that the sums stay in their registers, and so that no compiler
// flag lets a VNNI instruction into other code.

// Two 16-bit sums a lane. They may wrap around on the way, and end within range: see kRun.
struct PairProduct {
  static constexpr bool kBytes = true, kInRuns = true;
  static FASTMLR_INLINE Words add(Words sums, Words rows, Words query) {
    Words pairs;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(sums), "=&v"(pairs)
        : "v"(rows), "v"(query));
    return sums;
  }
  static FASTMLR_INLINE Words widen(Words sums) {
    asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "vm"(Words{} + 0x00010001u));
    return sums;
  }
};

// Only where has_integer_dots().
struct VnniProduct {
  static constexpr bool kBytes = true, kInRuns = false;
  static FASTMLR_INLINE Words add(Words sums, Words rows, Words query) {
#if FASTMLR_LANES == 16
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(rows), "v"(query));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(rows), "x"(query));
#endif
    return sums;
  }
};
#endif

// A strip is [steps, kStrip] words of queries. Each run of steps is led by one more line, the
// values at which its sums start: they take back the 128 that was added to the rows' bytes.
constexpr int64_t kUnrolled = 4;  // steps; their number is a multiple of this

template <typename Product>
constexpr int64_t run_length(int64_t steps) {
  return Product::kInRuns ? kRun : steps;
}

// How often a strip's product with a panel turns to the `Lookahead`.
template <typename Product>
constexpr int64_t fetches_in_strip(int64_t steps) {
  return ceil_div(steps, Product::kInRuns ? kRun : kUnrolled) *
         (kPanelRows / kVectorsAtOnce / kLanes);
}

template <typename Product>
constexpr int64_t strip_words(int64_t steps) {
  return (steps + ceil_div(steps, run_length<Product>(steps))) * kStrip;
}

// Moves one query from its lane of a group to its place in a strip.
template <typename Product>
void place_query(const Word* lane, int64_t steps, Word* place) {
  const int64_t length = run_length<Product>(steps);
  for (int64_t first = 0; first < steps; first += length) {
    Word* start = place;
    uint32_t halves[2] = {};
    place += kStrip;
    for (int64_t step = first; step < smaller(steps, first + length); ++step, place += kStrip) {
      const uint32_t word = *place = lane[step * kGroup] ^ (Product::kBytes ? 0x80808080u : 0);
      for (int i = 0; Product::kBytes && i < 4; ++i) {
        halves[i / 2] -= 128 * static_cast<int8_t>(word >> 8 * i);
      }
    }
    *start = Product::kInRuns ? (halves[0] & 0xffff) | halves[1] << 16 : halves[0] + halves[1];
  }
}

// Memory that the next panel needs, fetched a few lines at a time while this one is multiplied.
struct Lookahead {
  uintptr_t next, end;
  int64_t bytes_at_once;

  FASTMLR_INLINE void fetch() {
    if (next >= end) return;
    for (const uintptr_t stop = next + bytes_at_once; next < stop; next += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    }
  }
};

// Fills tile [height, kPanelRows]. The panel's groups lie `group_words` apart.
template <typename Product, int height>
__attribute__((noinline)) void multiply_strip(const Word* strip, const Word* panel,
                                              int64_t group_words, int64_t steps, Word* tile,
                                              Lookahead& lookahead) {
  using Numbers = std::conditional_t<Product::kBytes, Words, Vec>;
  Lookahead ahead = lookahead;
  const int64_t apart = kLanes == kGroup ? group_words : kLanes;
  for (int column = 0; column < kPanelRows; column += kVectorsAtOnce * kLanes) {
    const Word* rows = panel + column / kGroup * group_words + column % kGroup;
    const Word* query = strip;
    for (int64_t first = 0; first < steps; first += run_length<Product>(steps)) {
      Numbers sums[height][kVectorsAtOnce];
#pragma GCC unroll 6
      for (int r = 0; r < height; ++r) {
#pragma GCC unroll 4
        for (Numbers& sum : sums[r]) sum = (Numbers)(Words{} + query[r]);
      }
      query += kStrip;
      const auto step = [&]() __attribute__((always_inline)) {
        Numbers right[kVectorsAtOnce];
#pragma GCC unroll 4
        for (int v = 0; v < kVectorsAtOnce; ++v) right[v] = (Numbers)load(rows + v * apart);
#pragma GCC unroll 6
        for (int r = 0; r < height; ++r) {
          const Numbers word = (Numbers)(Words{} + query[r]);
#pragma GCC unroll 4
          for (int v = 0; v < kVectorsAtOnce; ++v) {
            sums[r][v] = Product::add(sums[r][v], right[v], word);
          }
        }
        query += kStrip, rows += kGroup;
      };
      const Word* end = rows + smaller(steps - first, run_length<Product>(steps)) * kGroup;
      if constexpr (Product::kInRuns) {  // unrolled, GCC would move the sums between registers
        ahead.fetch();
#pragma GCC unroll 1
        do step();
        while (rows != end);
      } else {
        do ahead.fetch(), step(), step(), step(), step();
        while (rows != end);
      }
      const auto write = [&](auto adding) __attribute__((always_inline)) {
#pragma GCC unroll 6
        for (int r = 0; r < height; ++r) {
#pragma GCC unroll 4
          for (int v = 0; v < kVectorsAtOnce; ++v) {
            Word* target = tile + r * kPanelRows + column + v * kLanes;
            Words sum = (Words)sums[r][v];
            if constexpr (Product::kInRuns) sum = Product::widen(sum);
            store(target, adding ? load(target) + sum : sum);
          }
        }
      };
      Product::kInRuns&& first > 0 ? write(std::true_type{}) : write(std::false_type{});
    }
  }
  lookahead.next = ahead.next;
}

}  // namespace fastmlr::FASTMLR_ISA
