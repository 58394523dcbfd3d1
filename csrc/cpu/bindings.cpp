// The Python module fastmlr._cpu. fastmlr/backends/cpu.py is its only caller.
#include <pybind11/pybind11.h>

#include "api.h"
#include "arguments.h"

namespace py = pybind11;

namespace fastmlr {
namespace {

// The instruction sets that this build has and this processor runs, best first.
py::dict instruction_sets() {
  py::dict sets;
  const auto add = [&](const char* name, const Kernels& kernels) {
    sets[name] = py::cast(&kernels, py::return_value_policy::reference);
  };
#if defined(FASTMLR_X86)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
#if defined(FASTMLR_EMULATE_AVX512)
  const bool has_avx512 = true;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
#endif
  if (has_avx2 && has_avx512) add("avx512", avx512::kernels);
  if (has_avx2) add("avx2", avx2::kernels);
#endif
  add("baseline", baseline::kernels);
  return sets;
}

// Asks the kernel for its workspace size, gets a tensor of that many bytes from `allocate`, and
// runs the kernel without the GIL.
template <typename Job>
void launch(void (*kernel)(const Job&, Context&), const Job& job, int threads,
            const py::function& allocate) {
  Context sizing{nullptr, threads};
  kernel(job, sizing);
  const py::object workspace = allocate(sizing.bytes);
  Context context{pointer<char>(workspace.attr("data_ptr")().cast<Address>()), threads};
  const py::gil_scoped_release release;
  kernel(job, context);
}

void stress(const Kernels& kernels, int threads, const py::function& allocate, int64_t batch,
            int64_t n, int64_t m, Address z, MatrixArgument dissimilarity, MatrixArgument weights,
            Address value, Address gradient) {
  launch(kernels.stress,
         {batch, n, m, pointer<float>(z), matrix(dissimilarity), matrix(weights),
          pointer<float>(value), pointer<float>(gradient)},
         threads, allocate);
}

void dcca(const Kernels& kernels, int threads, const py::function& allocate, int64_t batch,
          int64_t n, int64_t m, double alpha, Address p, Address e, Address value,
          Address p_gradient, Address e_gradient) {
  launch(kernels.dcca,
         {.batch = batch,
          .n = n,
          .m = m,
          .alpha = alpha,
          .sides = {pointer<float>(p), pointer<float>(e)},
          .value = pointer<float>(value),
          .gradients = {pointer<float>(p_gradient), pointer<float>(e_gradient)}},
         threads, allocate);
}

void nearest(const Kernels& kernels, int threads, const py::function& allocate, int64_t query_count,
             int64_t n, int64_t d, int64_t k, bool cosine, Address queries, Address codebook,
             Address distances, Address indices) {
  launch(kernels.nearest,
         {query_count, n, d, k, cosine, pointer<float>(queries), pointer<float>(codebook),
          pointer<float>(distances), pointer<int64_t>(indices)},
         threads, allocate);
}

void prior(const Kernels& kernels, int threads, const py::function& allocate, int64_t n, int64_t d,
           int64_t k, double s, double tau, Address embeddings, MatrixArgument similarity,
           Address indices, Address values, Address kept) {
  launch(kernels.prior,
         {n, d, k, s, tau, pointer<float>(embeddings), matrix(similarity),
          pointer<int64_t>(indices), pointer<float>(values), pointer<float>(kept)},
         threads, allocate);
}

void prior_backward(const Kernels& kernels, int threads, const py::function& allocate, int64_t n,
                    int64_t d, int64_t k, double s, double tau, Address upstream, Address kept,
                    Address kept_gradient, Address embeddings, Address indices, Address offsets,
                    Address edges, Address gradient) {
  const Transpose transpose{pointer<int64_t>(offsets), pointer<int64_t>(edges)};
  launch(kernels.prior_backward,
         {n, d, k, s, tau, pointer<float>(upstream), pointer<float>(kept),
          pointer<float>(kept_gradient), pointer<float>(embeddings), pointer<int64_t>(indices),
          transpose, pointer<float>(gradient)},
         threads, allocate);
}

void propagate(const Kernels& kernels, int threads, const py::function& allocate, int64_t batch,
               int64_t n, int64_t d, int64_t k, Address indices, Address values, Address offsets,
               Address edges, MatrixArgument h, MatrixArgument residual, float slope, Address signs,
               Address out, bool labels_last) {
  const Transpose transpose{pointer<int64_t>(offsets), pointer<int64_t>(edges)};
  launch(kernels.propagate,
         {batch, n, d, k, pointer<int64_t>(indices), pointer<float>(values), transpose, matrix(h),
          matrix(residual), slope, pointer<SignWord>(signs), pointer<float>(out), labels_last},
         threads, allocate);
}

void edge_gradient(const Kernels& kernels, int threads, const py::function& allocate, int64_t batch,
                   int64_t n, int64_t d, int64_t k, Address indices, Address h,
                   MatrixArgument upstream, float slope, Address signs, Address gradient) {
  launch(kernels.edge_gradient,
         {batch, n, d, k, pointer<int64_t>(indices), pointer<float>(h), matrix(upstream), slope,
          pointer<SignWord>(signs), pointer<float>(gradient)},
         threads, allocate);
}

void radii(const Kernels& kernels, int threads, const py::function& allocate, int64_t words,
           int64_t n, int64_t k, Address bits, Address out) {
  launch(kernels.radii, {n, words, k, pointer<uint64_t>(bits), pointer<int32_t>(out)}, threads,
         allocate);
}

void transpose(int64_t n, int64_t k, Address indices, Address offsets, Address edges) {
  const py::gil_scoped_release release;
  transpose_graph(pointer<int64_t>(indices), n, k, pointer<int64_t>(offsets),
                  pointer<int64_t>(edges));
}

}  // namespace
}  // namespace fastmlr

PYBIND11_MODULE(_cpu, module) {
  using namespace fastmlr;
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("stress", stress)
      .def("dcca", dcca)
      .def("nearest", nearest)
      .def("prior", prior)
      .def("prior_backward", prior_backward)
      .def("propagate", propagate)
      .def("edge_gradient", edge_gradient)
      .def("radii", radii)
      .def("multiply_add", [](const Kernels& kernels, int threads, int64_t rounds) {
        return kernels.multiply_add(threads, rounds);
      });
  module.def("instruction_sets", instruction_sets);
  module.def("transpose", transpose);
#if defined(_OPENMP)
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
