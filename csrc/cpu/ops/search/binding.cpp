#if defined(FASTMLR_X86)
#include <cpuid.h>
#endif

#include "cpu/common/launch.h"
#include "cpu/ops/search/plan.h"

namespace fastmlr {
namespace {

// Whether vpdpbusd runs on the chosen instruction set's vectors. Not every compiler's
// __builtin_cpu_supports knows AVX-VNNI.
bool has_vnni() {
#if defined(FASTMLR_X86)
  static const bool wide = __builtin_cpu_supports("avx512vnni"), narrow = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);
  }();
  const InstructionSet chosen = chosen_instruction_set();
  return chosen == InstructionSet::avx512 ? wide : chosen == InstructionSet::avx2 && narrow;
#else
  return false;
#endif
}

Metric metric_of(const Call& call) { return static_cast<Metric>(call.integer("metric", 0, 2)); }

// Returns the values and the indices.
void search(const Call& call) {
  const Shape queries = call.shape("queries", 2, 2);
  const int64_t count = queries[0], d = queries[1], n = call.shape("rows", 2, 2)[0];
  const int64_t k = call.integer("k", 1, n);
  const int64_t excluded = call.given("exclude") ? call.shape("exclude", 2, 2)[1] : 0;
  const Metric metric = metric_of(call);
  call.require(n <= INT32_MAX, "there must be fewer than 2^31 rows");
  launch(call, search_kernel,
         {.query_count = count,
          .n = n,
          .d = d,
          .k = k,
          .excluded = excluded,
          .metric = metric,
          .screen = static_cast<Screen>(call.integer("screen", 0, 2)),
          .vnni = has_vnni(),
          .queries = call.floats("queries", queries),
          .rows = call.matrix("rows", {n, d}),
          .packed = call.given("packed")
                        ? call.array<uint8_t>("packed", {PackedLayout(n, d, metric).bytes})
                        : nullptr,
          .bias = call.given("bias") ? call.floats("bias", {n}) : nullptr,
          .exclude = excluded ? call.array<int64_t>("exclude", {count, excluded}) : nullptr,
          .values = call.output<float>({count, k}),
          .indices = call.output<int64_t>({count, k})});
}

// Fills `packed`.
void pack_rows(const Call& call) {
  const Shape shape = call.shape("rows", 2, 2);
  const Metric metric = metric_of(call);
  launch(call, pack_rows_kernel,
         {.n = shape[0],
          .d = shape[1],
          .metric = metric,
          .rows = call.matrix("rows", shape),
          .packed =
              call.writable<uint8_t>("packed", {PackedLayout(shape[0], shape[1], metric).bytes})});
}

// How the int8 screen would multiply here.
void byte_product(const Call& call) {
  const bool portable = chosen_instruction_set() == InstructionSet::baseline;
  call.output_text(portable ? "portable" : has_vnni() ? "vnni" : "pairs");
}

const Binding searching("search",
                        {"queries", "rows", "packed", "bias", "exclude", "k", "metric", "screen"},
                        search),
    packing("pack_rows", {"rows", "metric", "packed"}, pack_rows),
    asking("byte_product", {}, byte_product);

}  // namespace
}  // namespace fastmlr
