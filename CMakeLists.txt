cmake_minimum_required(VERSION 3.24)
project(sdm_fast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

set(SDM_FAST_CUDA auto CACHE STRING "Build the CUDA kernels: auto, on or off")
if(NOT SDM_FAST_CUDA MATCHES "^(auto|on|off)$")
  message(FATAL_ERROR "SDM_FAST_CUDA must be auto, on or off, not '${SDM_FAST_CUDA}'")
endif()

option(SDM_FAST_KERNELS_ONLY "Compile only the CPU kernels, without Python headers for the target" OFF)

find_package(OpenMP COMPONENTS CXX)
include_directories(csrc)

# CPU code that is independent of the instruction set.
add_library(scalar OBJECT csrc/common/workspace.cpp csrc/sinkhorn/exact_solver.cpp)
set(cpu_libraries scalar)

# Compiles the dispatch table in `source` for one instruction set; csrc/bindings.cpp selects among them at run time.
# Arguments after vector_bytes are the compiler flags for that instruction set.
function(add_kernels name source vector_bytes)
  add_library(${name} OBJECT csrc/${source})
  target_compile_definitions(${name} PRIVATE SDM_KERNELS=${name}_kernels SDM_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name} PRIVATE
    -fopenmp-simd       # SDM_SIMD loops vectorize even without the OpenMP runtime
    -fno-math-errno     # sqrt compiles to one instruction
    -fno-trapping-math  # conditional expressions compile to branch-free selects
    -ffp-contract=fast  # multiplications and additions fuse into FMAs
    ${ARGN})
  if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
    target_compile_options(${name} PRIVATE
      -fmax-type-align=4  # otherwise Clang assumes that the reference from Simd::at has full vector alignment
      -Wno-pass-failed)   # SDM_SIMD is only a hint, so a loop that is not vectorized needs no warning
  endif()
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  set(cpu_libraries ${cpu_libraries} ${name} PARENT_SCOPE)
endfunction()

add_kernels(portable cpu_kernels.cpp 16)
add_kernels(portable_training training_kernels.cpp 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_target 32 -mavx2 -mfma)
  set(avx512_target 64 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
  set(available_kernels SDM_X86)
  foreach(name avx2 avx512)
    add_kernels(${name} cpu_kernels.cpp ${${name}_target})
    add_kernels(${name}_training training_kernels.cpp ${${name}_target})
    add_kernels(${name}_transformer transformer_kernels.cpp ${${name}_target})
  endforeach()
  add_kernels(avx512_vnni_transformer transformer_kernels.cpp ${avx512_target} -mavx512vnni)

  # AVX-VNNI needs GCC 11 or Clang 12, and an assembler of the same age.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -mavxvnni)
  check_cxx_source_compiles([[int main() { asm("{vex} vpdpbusd %ymm0, %ymm1, %ymm2"); }]] HAS_AVX_VNNI)
  unset(CMAKE_REQUIRED_FLAGS)
  if(HAS_AVX_VNNI)
    add_kernels(avx_vnni_transformer transformer_kernels.cpp ${avx2_target} -mavxvnni)
    list(APPEND available_kernels SDM_AVX_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_kernels(neon_dotprod_transformer transformer_kernels.cpp 16 -march=armv8.2-a+dotprod)
  set(available_kernels SDM_NEON_DOTPROD)
endif()

if(SDM_FAST_KERNELS_ONLY)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS csrc/bindings.cpp)
target_link_libraries(_native PRIVATE ${cpu_libraries})
target_compile_definitions(_native PRIVATE ${available_kernels})

if(NOT SDM_FAST_CUDA STREQUAL "off")
  find_program(NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NVCC AND NOT DEFINED ENV{CUDACXX})
    set(ENV{CUDACXX} ${NVCC})
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)

    # "-real" emits only SASS. The last architecture also gets PTX, which the driver JIT-compiles for newer GPUs.
    if(DEFINED ENV{CUDAARCHS})
      set(architectures $ENV{CUDAARCHS})
    elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
      set(architectures 75-real 80-real 90-real 100-real 120)
    elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 11.8)
      set(architectures 70-real 80-real 90)
    else()
      set(architectures 70-real 80)
    endif()

    target_sources(_native PRIVATE csrc/cuda_launch.cu)
    set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static)
    # Python reads this description as _native.CUDA_BUILD_INFO.
    string(REPLACE ";" " " architecture_list "${architectures}")
    target_compile_definitions(_native PRIVATE SDM_CUDA="nvcc ${CMAKE_CUDA_COMPILER_VERSION} for ${architecture_list}")
  elseif(SDM_FAST_CUDA STREQUAL "on")
    message(FATAL_ERROR "SDM_FAST_CUDA=on, but no working nvcc was found: put it on PATH or set CUDACXX")
  endif()
endif()
