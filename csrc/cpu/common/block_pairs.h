// Work on one triangle of a symmetric matrix, block by block.
#pragma once

#include <atomic>
#include <thread>

#include "cpu/common/schedule.h"

namespace fastmlr::FASTMLR_ISA {

// Rows start to start + length - 1.
struct Block {
  int64_t number, start, length;
};

struct BlockPair {
  Block rows, columns;  // rows.number ≤ columns.number

  bool diagonal() const { return rows.number == columns.number; }
};

struct GroupPair {
  int64_t round, low, high;  // groups low ≤ high
};

// Every group meets every other, and itself, one meeting a round. The groups sit on a circle of odd
// length that turns by a seat each round, and each meets the one opposite. The one that is left
// over meets itself or, where the groups are even in number, the last group, which sits outside.
struct RoundRobin {
  explicit RoundRobin(int64_t groups)
      : groups(groups), circle(groups - 1 + groups % 2), meetings(groups * (groups + 1) / 2) {}

  GroupPair operator[](int64_t number) const {
    const int64_t seats = (circle + 1) / 2;
    const int64_t round = smaller(number / seats, circle), seat = number - round * seats;
    if (round == circle) return {round, seat, seat};  // small tasks even out the threads' ends
    const int64_t one = (round + seat) % circle;
    const int64_t other = seat == 0 && circle < groups ? circle : (round + circle - seat) % circle;
    return {round, smaller(one, other), larger(one, other)};
  }

  int64_t groups, circle, meetings;
};

// n rows cut into nearly equal blocks that start on whole vectors.
class Blocks {
 public:
  // No more blocks than n has vectors.
  Blocks(int64_t n, int64_t count) : n_(n), vectors_(ceil_div(n, kLanes)), count_(count) {}

  // Blocks of up to `longest` rows, a multiple of 16, for `for_each_pair` with this many threads.
  static Blocks for_team(int64_t n, int64_t longest, int threads) {
    constexpr int64_t kShortest = 32;
    // A pair takes two blocks for itself, so this many keep all the threads busy.
    const int64_t enough = threads > 1 ? smaller(2 * threads, n / kShortest) : 1;
    return {n, larger(ceil_div(n, longest), enough)};
  }

  int64_t count() const { return count_; }
  int64_t longest() const { return ceil_div(vectors_, count_) * kLanes; }

  Block operator[](int64_t number) const {
    const int64_t first = start(number);
    return {number, first, start(number + 1) - first};
  }

  // Calls body(pair, next, worker) for every pair of blocks. `next` is the pair that this worker is
  // likely to take next, or at the end the same pair again.
  //
  // Groups of neighbouring blocks meet as in a round-robin tournament. A meeting waits until both
  // groups have finished their earlier ones, so `body` may update the rows of both its blocks, and
  // those updates come in the same order however fast each thread is.
  template <typename Body>
  void for_each_pair(Team team, const Body& body) const {
    constexpr int64_t kMostGroups = 512, kGroupLength = 6;
    const int64_t wanted = team.size == 1 ? 1 : larger(4 * team.size, count_ / kGroupLength);
    const RoundRobin schedule(smaller(smaller(wanted, count_), kMostGroups));
    const int64_t workers = smaller(team.size, schedule.groups);
    const auto first_of = [&](int64_t group) { return count_ * group / schedule.groups; };
    std::atomic<int16_t> meetings_done[kMostGroups] = {};
    std::atomic<int64_t> next_meeting = 0;

    team.run(workers, [&](int64_t, int worker) {
      for (int64_t number; (number = next_meeting++) < schedule.meetings;) {
        const auto [round, low, high] = schedule[number];
        while (meetings_done[low] < round || meetings_done[high] < round) std::this_thread::yield();
        // A block of columns stays in the cache while the blocks of rows pass it.
        const int64_t top = first_of(low), bottom = first_of(low + 1), end = first_of(high + 1);
        for (int64_t i = top, j = first_of(high); j < end;) {
          const BlockPair pair{(*this)[i], (*this)[j]};
          if (++i == bottom || i > j) i = top, ++j;
          BlockPair next = pair;
          if (j < end) {
            next = {(*this)[i], (*this)[j]};
          } else if (number + workers < schedule.meetings) {
            const GroupPair likely = schedule[number + workers];
            next = {(*this)[first_of(likely.low)], (*this)[first_of(likely.high)]};
          }
          body(pair, next, worker);
        }
        meetings_done[low] = meetings_done[high] = static_cast<int16_t>(round + 1);
      }
    });
  }

 private:
  int64_t start(int64_t number) const { return smaller(n_, vectors_ * number / count_ * kLanes); }

  int64_t n_, vectors_, count_;
};

}  // namespace fastmlr::FASTMLR_ISA
