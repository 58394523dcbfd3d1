cmake_minimum_required(VERSION 3.24)
project(fastmlr LANGUAGES CXX)

set(FASTMLR_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO where nvcc works")
option(FASTMLR_WERROR "Treat warnings as errors" OFF)
option(FASTMLR_SANITIZE "Build the CPU kernels with AddressSanitizer and UBSan" OFF)
option(FASTMLR_EMULATE_AVX512 "For tests: build the 16-lane kernels from AVX2 instructions" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(FASTMLR_WARNINGS -Wall -Wextra)
if(FASTMLR_WERROR)
  list(APPEND FASTMLR_WARNINGS -Werror)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_subdirectory(csrc/cpu)
if(FASTMLR_CUDA)
  add_subdirectory(csrc/cuda)
endif()
