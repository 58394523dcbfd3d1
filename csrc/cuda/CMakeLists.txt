# Builds fastmlr._cuda. With FASTMLR_CUDA=AUTO, a missing or unusable nvcc only leaves it out.
macro(give_up reason)
  unset(CMAKE_CUDA_COMPILER CACHE)  # so that the next build looks again
  if(NOT FASTMLR_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "FASTMLR_CUDA is ${FASTMLR_CUDA}, but ${reason}.")
  endif()
  message(STATUS "Building without the CUDA kernels: ${reason}.")
  return()
endmacro()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  give_up("no working nvcc was found (put it on PATH, or set CUDACXX)")
endif()
enable_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER_ID STREQUAL "NVIDIA" OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  give_up("they need nvcc 12 or later")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
pybind11_add_module(_cuda NO_EXTRAS ../common/call.cpp ${sources})
target_compile_definitions(_cuda PRIVATE FASTMLR_MODULE=_cuda FASTMLR_ANY_DEVICE)
install(TARGETS _cuda DESTINATION fastmlr)
target_include_directories(_cuda PRIVATE ..)
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES OFF
                      CUDA_RUNTIME_LIBRARY Static)

# One PTX is assembled for each generation, and shipped for the driver to compile on later ones.
set(generations 80 90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND generations 100 120)
endif()
list(TRANSFORM generations PREPEND -gencode=arch=compute_80,code=sm_ OUTPUT_VARIABLE nvcc_flags)
list(APPEND nvcc_flags -gencode=arch=compute_80,code=compute_80 --threads=2)
list(TRANSFORM FASTMLR_WARNINGS PREPEND -Xcompiler= OUTPUT_VARIABLE host_flags)
if(FASTMLR_WERROR)
  list(APPEND nvcc_flags --Werror=all-warnings)
endif()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags};${host_flags}>"
                       "$<$<COMPILE_LANGUAGE:CXX>:${FASTMLR_WARNINGS}>")
