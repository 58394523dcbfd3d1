// The choice of instruction set, and what Python may ask about this build.
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cpu/common/launch.h"

namespace fastmlr {
namespace {

constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};  // as `InstructionSet` is ordered

// A processor that runs an instruction set also runs those before it.
InstructionSet best_instruction_set() {
#if defined(FASTMLR_X86)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
#if defined(FASTMLR_EMULATE_AVX512)
  const bool has_avx512 = true;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
#endif
  if (has_avx2) return has_avx512 ? InstructionSet::avx512 : InstructionSet::avx2;
#endif
  return InstructionSet::baseline;
}

// Those that this processor runs, best first.
std::string instruction_set_names() {
  std::string names;
  for (int set = static_cast<int>(best_instruction_set()); set > 0; --set) {
    names.append(kNames[set]).append(", ");
  }
  return names.append(kNames[0]);
}

const Binding instruction_sets("instruction_sets", {}, [](const Call& call) {
  call.output_text(instruction_set_names().c_str());
});

const Binding instruction_set("instruction_set", {}, [](const Call& call) {
  call.output_text(kNames[static_cast<int>(chosen_instruction_set())]);
});

const Binding threading("threading", {}, [](const Call& call) {
#if defined(_OPENMP)
  call.output_text("OpenMP");
#else
  call.output_text("none");
#endif
});

}  // namespace

InstructionSet chosen_instruction_set() {
  const InstructionSet best = best_instruction_set();
  const char* forced = std::getenv("FASTMLR_CPU_ISA");
  if (!forced || !*forced) return best;
  for (int set = 0; set <= static_cast<int>(best); ++set) {
    if (std::strcmp(forced, kNames[set]) == 0) return InstructionSet{set};
  }
  throw std::invalid_argument(
      "FASTMLR_CPU_ISA must be an instruction set that this processor runs (" +
      instruction_set_names() + "), got '" + forced + "'");
}

}  // namespace fastmlr
