# A binding.cpp is compiled once, and every other source once for each instruction set.
file(GLOB_RECURSE bindings CONFIGURE_DEPENDS binding.cpp)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM kernels ${bindings})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(x86 ON)
  add_compile_definitions(FASTMLR_X86)
endif()

pybind11_add_module(_cpu NO_EXTRAS ../common/call.cpp ${bindings})
target_compile_definitions(_cpu PRIVATE FASTMLR_MODULE=_cpu)
install(TARGETS _cpu DESTINATION fastmlr)

function(configure_cpu_target target)
  target_include_directories(${target} PRIVATE ..)
  # -Wpsabi is about passing vectors between objects, which only matching builds ever do here.
  target_compile_options(${target} PRIVATE ${FASTMLR_WARNINGS} -Wno-psabi
                         -fno-math-errno -fno-trapping-math -ffp-contract=fast -fopenmp-simd)
  if(FASTMLR_SANITIZE)
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(${target} PRIVATE ${sanitizers})
    target_link_options(${target} PRIVATE ${sanitizers})
  endif()
endfunction()

function(add_instruction_set name lanes)
  add_library(${name} OBJECT ${kernels})
  configure_cpu_target(${name})
  target_compile_definitions(${name} PRIVATE FASTMLR_ISA=${name} FASTMLR_LANES=${lanes})
  target_compile_options(${name} PRIVATE ${ARGN})
  # Most kernels compile faster than these headers parse. A compiler cache cannot store the result.
  if(x86 AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${name} PRIVATE <algorithm> <atomic> <cmath> <immintrin.h> <thread>)
  endif()
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

configure_cpu_target(_cpu)

# Narrowest first: of several copies of a standard library function, the linker keeps the first.
add_instruction_set(baseline 4)
if(x86)
  set(avx2_flags -mavx2 -mfma -mbmi -mbmi2)
  add_instruction_set(avx2 8 ${avx2_flags})
  if(FASTMLR_EMULATE_AVX512)
    target_compile_definitions(_cpu PRIVATE FASTMLR_EMULATE_AVX512)
    add_instruction_set(avx512 16 ${avx2_flags})
  else()
    add_instruction_set(avx512 16 ${avx2_flags} -mavx512f -mavx512dq -mavx512vl -mavx512bw
                        -mprefer-vector-width=512)
  endif()
endif()
