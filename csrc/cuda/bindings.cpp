// The Python module fastmlr._cuda. fastmlr/backends/cuda.py is its only caller.
#include <pybind11/pybind11.h>

#include <utility>

#include "arguments.h"
#include "cuda/api.h"

namespace py = pybind11;

namespace fastmlr::gpu {
namespace {

using ContextArgument = std::tuple<int, Address, int, bool>;

// The workspace is a tensor from `allocate`. It may be freed while the kernels are still queued,
// because torch reuses memory in the order of the stream.
template <typename Job>
void run(void (*op)(const Job&, Context&), const Job& job, const ContextArgument& argument,
         const py::function& allocate) {
  const auto [device, stream, processors, allow_tf32] = argument;
  Context context{device, pointer<void>(stream), processors, allow_tf32};
  op(job, context);
  const py::object workspace = allocate(std::exchange(context.bytes, 0));
  context.workspace = pointer<char>(workspace.attr("data_ptr")().cast<Address>());
  const py::gil_scoped_release release;  // a launch blocks while the stream's queue is full
  op(job, context);
}

void run_stress(ContextArgument context, const py::function& allocate, int64_t batch, int64_t n,
                int64_t m, MatrixArgument z, MatrixArgument dissimilarity, MatrixArgument weights,
                Address value, Address gradient) {
  run(stress,
      {batch, n, m, matrix(z), matrix(dissimilarity), matrix(weights), pointer<float>(value),
       pointer<float>(gradient)},
      context, allocate);
}

void run_dcca(ContextArgument context, const py::function& allocate, int64_t batch, int64_t n,
              int64_t m, double alpha, MatrixArgument p, MatrixArgument e, Address value,
              Address p_gradient, Address e_gradient) {
  Dcca job{batch, n, m, alpha, {matrix(p), matrix(e)}, pointer<float>(value), {}};
  job.gradients[0] = pointer<float>(p_gradient);
  job.gradients[1] = pointer<float>(e_gradient);
  run(dcca, job, context, allocate);
}

}  // namespace
}  // namespace fastmlr::gpu

PYBIND11_MODULE(_cuda, module) {
  module.def("stress", fastmlr::gpu::run_stress);
  module.def("dcca", fastmlr::gpu::run_dcca);
}
