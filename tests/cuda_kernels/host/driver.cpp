// Runs one op outside Python, for the sanitizers, with every array in an allocation of its own:
//   driver OP BATCH N M DTYPE PROCESSORS GRADIENT WEIGHTED [SKIPPED_FILE SKIPPED_LINE]
#include <cstdlib>
#include <cstring>

#include "cuda/ops/dcca_penalty/job.h"
#include "cuda/ops/smacof_stress/job.h"
#include "emulator.h"

using namespace fastmlr;

namespace {

float uniform() { return static_cast<float>(drand48()); }

float* floats(int64_t count) { return static_cast<float*>(std::malloc(4 * count)); }

// Rows fall into five tight clusters, so that stress meets near pairs and far ones.
Matrix clustered(int64_t batch, int64_t rows, int64_t columns, Dtype dtype) {
  const int64_t count = batch * rows * columns;
  void* data = std::malloc(count * (dtype == Dtype::float32 ? 4 : 2));
  for (int64_t at = 0; at < count; ++at) {
    const float value = static_cast<float>(1 + at / columns % 5) + uniform() / 16;
    if (dtype == Dtype::float32) {
      static_cast<float*>(data)[at] = value;
    } else {  // finite as either half type
      static_cast<uint16_t*>(data)[at] = __builtin_bit_cast(uint32_t, value) >> 16;
    }
  }
  return {data, dtype, rows * columns, columns, 1};
}

template <typename Job>
void run(void (*op)(const Job&, gpu::Context&), const Job& job, int processors) {
  gpu::Context sizing{0, nullptr, processors, false}, context = sizing;
  op(job, sizing);
  context.workspace = static_cast<char*>(std::malloc(sizing.bytes));
  op(job, context);
}

}  // namespace

int main(int count, char** arguments) {
  const auto number = [&](int position) { return std::atoi(arguments[position]); };
  const int64_t batch = number(2), n = number(3), m = number(4);
  const Dtype dtype{number(5)};
  if (count > 9) {
    emulator::emulator_controls.skipped_file = arguments[9];
    emulator::emulator_controls.skipped_line = number(10);
  }
  const auto points = [&] { return clustered(batch, n, m, dtype); };
  const auto pairs = [&] { return clustered(batch, n, n, dtype); };
  const auto gradient = [&] { return number(7) ? floats(batch * n * m) : nullptr; };
  if (std::strcmp(arguments[1], "smacof_stress") == 0) {
    const Matrix weights = number(8) ? pairs() : Matrix{};
    run(gpu::stress, {batch, n, m, points(), pairs(), weights, floats(batch), gradient()},
        number(6));
  } else {
    run(gpu::dcca,
        {batch, n, m, 0.5, {points(), points()}, floats(batch), {gradient(), gradient()}},
        number(6));
  }
}
