// An optimiser's step on some rows of a weight, in one pass over each.
#include "cpu/common/exp_log.h"
#include "cpu/common/schedule.h"
#include "cpu/ops/update_rows/elements.h"
#include "cpu/ops/update_rows/plan.h"

namespace fastmlr::FASTMLR_ISA {
namespace {

constexpr int64_t kTaskElements = 8192;
// The rows lie far apart, where the processor would not look for them. So while one is updated,
// another is requested, this many elements on.
constexpr int64_t kElementsAhead = 512, kMostRowsAhead = 16;

// What is left of each quantity after the steps since a row's last update.
struct Fading {
  float weight, mean, square;

  static Fading over(int64_t steps, const UpdateRowsPlan& plan) {
    const auto power = [&](double base) {
      return static_cast<float>(base == 0 || base == 1 ? base : std::pow(base, steps));
    };
    return {power(std::fmax(1 - plan.rate * plan.weight_decay, 0)), power(plan.beta1),
            power(plan.beta2)};
  }
};

// Each pointer and number is copied here, as the compiler must assume that a store changes a plan.
template <Dtype dtype>
struct Updater {
  explicit Updater(const UpdateRowsPlan& plan)
      : gradient(plan.gradient.data),
        gradient_dtype(plan.gradient.dtype),
        weight(plan.weight),
        means(plan.means),
        squares(plan.squares),
        new_mean(1 - plan.beta1),
        new_square(1 - plan.beta2),
        key(scramble(scramble(plan.seed + 1) + static_cast<uint32_t>(plan.step))) {
    const bool adam = plan.rule == UpdateRule::adam;
    const double correction = adam ? std::sqrt(1 - std::pow(plan.beta2, plan.step)) : 1;
    rate = plan.rate * correction / (adam ? 1 - std::pow(plan.beta1, plan.step) : 1);
    epsilon = plan.epsilon * correction;
  }

  // `count` elements, which start at `from` in the gradient and at `to` in the weight.
  FASTMLR_INLINE void adam(int64_t from, int64_t to, int64_t count, int64_t next,
                           Fading fading) const {
    for_elements(count, [&](auto elements, int64_t i) __attribute__((always_inline)) {
      request(next + i), prefetch(squares, next + i, 1);
      const auto g = read_gradient(elements, from + i);
      const auto square = fading.square * elements.read(squares, to + i) + new_square * g * g;
      elements.write(squares, to + i, square);
      auto mean = g;
      if (means) {
        prefetch(means, next + i, 1);
        mean = fading.mean * elements.read(means, to + i) + new_mean * g;
        elements.write(means, to + i, mean);
      }
      move(elements, to + i, fading, rate * mean / (elements.root(square) + epsilon));
    });
  }

  FASTMLR_INLINE void adagrad(int64_t from, int64_t row, int64_t width, int64_t next_row,
                              Fading fading) const {
    prefetch(squares, next_row, 1);
    squares[row] += sum_of_squares(gradient, gradient_dtype, from, width) / width;
    const float scale = rate / (std::sqrt(squares[row]) + epsilon);
    for_elements(width, [&](auto elements, int64_t i) __attribute__((always_inline)) {
      request(next_row * width + i);
      move(elements, row * width + i, fading, scale * read_gradient(elements, from + i));
    });
  }

  const void* gradient;
  Dtype gradient_dtype;
  void* weight;
  float *means, *squares;
  float new_mean, new_square;  // the gradient's share in each
  uint32_t key;
  float rate, epsilon;  // with Adam's corrections for its start from 0

 private:
  FASTMLR_INLINE void request(int64_t at) const {
    prefetch(static_cast<const char*>(weight), at * element_bytes(dtype), 1);
  }

  // A gradient has the weight's dtype, or float32.
  FASTMLR_INLINE auto read_gradient(auto elements, int64_t at) const {
    return elements.read(gradient, at, gradient_dtype == dtype ? dtype : Dtype::float32);
  }

  FASTMLR_INLINE void move(auto elements, int64_t at, Fading fading, auto change) const {
    const auto moved = fading.weight * elements.read(weight, at, dtype) - change;
    elements.write(weight, at, dtype, moved, key);
  }
};

template <Dtype dtype>
void run(const UpdateRowsPlan& plan, int threads) {
  const int64_t count = plan.count, width = plan.width;
  const Updater<dtype> shared(plan);
  const Fading one_step = Fading::over(1, plan);
  const Team team{useful_threads(16. * count * larger(width, plan.rows ? 16 : 1), threads)};
  if (plan.rule == UpdateRule::adam && !plan.rows && !plan.last_steps) {  // rows do not matter
    return team.run_ranges(count * width, kTaskElements, [&](int64_t begin, int64_t end, int) {
      [[maybe_unused]] const FlushTinyNumbers flush;
      Updater<dtype>(shared).adam(begin, begin, end - begin, begin + kElementsAhead, one_step);
    });
  }
  const int64_t ahead = smaller(ceil_div(kElementsAhead, width), kMostRowsAhead);
  team.run_ranges(count, ceil_div(kTaskElements, width), [&](int64_t begin, int64_t end, int) {
    [[maybe_unused]] const FlushTinyNumbers flush;
    const Updater<dtype> updater = shared;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = plan.rows ? plan.rows[i] : i;
      const int64_t next = plan.rows ? plan.rows[smaller(i + ahead, count - 1)] : i + ahead;
      Fading fading = one_step;
      if (plan.last_steps) {
        prefetch(plan.last_steps, next, 1);
        // Only the lowest 32 bits of a step are stored.
        const uint32_t waited = plan.step - std::exchange(plan.last_steps[row], plan.step);
        if (waited != 1) fading = Fading::over(waited, plan);
      }
      if (plan.rule == UpdateRule::adam) {
        updater.adam(i * width, row * width, width, next * width, fading);
      } else {
        updater.adagrad(i * width, row, width, next, fading);
      }
    }
  });
}

}  // namespace

void update_rows(const UpdateRowsPlan& plan, Context& context) {
  if (context.sizing()) return;
  if (plan.weight_dtype == Dtype::bfloat16) return run<Dtype::bfloat16>(plan, context.threads);
  if (plan.weight_dtype == Dtype::float16) return run<Dtype::float16>(plan, context.threads);
  run<Dtype::float32>(plan, context.threads);
}

}  // namespace fastmlr::FASTMLR_ISA
