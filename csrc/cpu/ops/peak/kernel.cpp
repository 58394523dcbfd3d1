// Arithmetic on registers alone: timed, it gives the roofline's peak.
#include "cpu/common/schedule.h"
#include "cpu/ops/peak/plan.h"

namespace fastmlr::FASTMLR_ISA {

void multiply_add(const PeakPlan& plan, Context& context) {
  if (context.sizing()) return;
  const int threads = context.threads;
  const int64_t rounds = plan.rounds;
  constexpr int kChains = 12;  // more than the units' count times their latency
  Team{threads}.run(threads, [=](int64_t, int) {
    volatile float unknown = 0.5f;
    const Vec half = splat(unknown);
    Vec chains[kChains];
    for (Vec& chain : chains) chain = splat(unknown);
    for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (Vec& chain : chains) chain = chain * half + half;
    }
    Vec total{};
#pragma GCC unroll 12
    for (const Vec& chain : chains) total += chain;
    unknown = sum(total);
  });
  *plan.operations = 2.0 * threads * rounds * kChains * kLanes;
}

}  // namespace fastmlr::FASTMLR_ISA
