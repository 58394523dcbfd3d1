// An optimiser's step on some rows of a weight, in one pass. A row first catches up on the decay
// of the steps that it missed.
#include "cpu/common/exp_log.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/update_rows/plan.h"

namespace fastmlr::FASTMLR_ISA {

void update_rows(const UpdateRowsPlan& plan, Context& context) {
  if (context.sizing()) return;
  const int64_t width = plan.width;
  const float fresh = 1 - plan.memory, floor = plan.epsilon * plan.epsilon, rate = plan.rate;
  const Team team{useful_threads(8. * plan.count * width, context.threads)};
  team.run_ranges(plan.count, 64, [&](int64_t begin, int64_t end, int) {
    [[maybe_unused]] const FlushTinyNumbers flush;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = plan.rows[i], next = plan.rows[smaller(i + 1, end - 1)];
      const float waited = plan.step - plan.last_steps[row];
      const float memory = std::pow(plan.memory, waited), decay = std::pow(plan.decay, waited);
      plan.last_steps[row] = plan.step;
      const float* gradient = plan.gradient + i * width;
      float *weight = plan.weight + row * width, *squares = plan.squares + row * width;
      int64_t c = 0;
      for (; c + kLanes <= width; c += kLanes) {
        prefetch(plan.weight, next * width + c, 1), prefetch(plan.squares, next * width + c, 1);
        const Vec g = load(gradient + c), square = memory * load(squares + c) + fresh * g * g;
        const Vec inverse = square_root(square < floor ? splat(floor) : square).inverse;
        store(squares + c, square);
        store(weight + c, decay * load(weight + c) - rate * g * inverse);
      }
      for (; c < width; ++c) {
        squares[c] = memory * squares[c] + fresh * gradient[c] * gradient[c];
        const float spread = std::sqrt(squares[c] < floor ? floor : squares[c]);
        weight[c] = decay * weight[c] - rate * gradient[c] / spread;
      }
    }
  });
}

}  // namespace fastmlr::FASTMLR_ISA
