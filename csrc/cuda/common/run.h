// How a binding runs a CUDA op. Its first parameters are "stream", "processors" and "allow_tf32".
#pragma once

#include <utility>

#include "common/call.h"
#include "cuda/common/context.h"

namespace fastmlr::gpu {

// The workspace may be freed while the kernels are still queued, because torch reuses memory in the
// order of the stream.
template <typename Job>
void run(const Call& call, void (*op)(const Job&, Context&), const Job& job) {
  Context context{
      call.device_index(), reinterpret_cast<void*>(call.integer("stream", 0, INT64_MAX)),
      static_cast<int>(call.integer("processors", 1, INT32_MAX)), call.flag("allow_tf32")};
  op(job, context);
  context.workspace = call.scratch(std::exchange(context.bytes, 0));
  call.without_gil([&] { op(job, context); });  // a launch blocks while the stream's queue is full
}

// A gradient that `flag` does not ask for is an empty tensor to Python, and null to the op.
inline float* gradient_output(const Call& call, const char* flag, const Shape& shape) {
  if (call.flag(flag)) return call.output<float>(shape);
  call.output<float>({0});
  return nullptr;
}

}  // namespace fastmlr::gpu
