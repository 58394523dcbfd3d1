#include "cpu/common/launch.h"
#include "cpu/ops/peak/plan.h"

namespace fastmlr {
namespace {

// Keeps every thread's FMA units busy, and returns the floating-point operations done.
void multiply_add(const Call& call) {
  double operations = 0;
  launch(call, multiply_add_kernel,
         {.rounds = call.integer("rounds", 0, INT64_MAX), .operations = &operations});
  call.output_number(operations);
}

const Binding binding("multiply_add", {"rounds"}, multiply_add);

}  // namespace
}  // namespace fastmlr
