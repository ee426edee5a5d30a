cmake_minimum_required(VERSION 3.20...4.0)
project(fusemlp LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)

find_package(xsimd 14 CONFIG QUIET)
if(NOT xsimd_FOUND)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import pythran; print(pythran.get_include())"
    OUTPUT_VARIABLE pythran_headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  add_library(xsimd INTERFACE)
  target_include_directories(xsimd SYSTEM INTERFACE "${pythran_headers}")
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(default_engines baseline avx2 avx512)
else()
  set(default_engines baseline)
endif()
set(FUSEMLP_ENGINES "${default_engines}" CACHE STRING "The instruction sets to build")

set(flags_baseline "")
set(flags_avx2 -mavx2 -mfma -mbmi -mbmi2 -mprfchw)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl
                 -mprefer-vector-width=512)
# AVX-512's tile sizes on plain C++ vectors, to test them on any processor.
set(flags_emulated -DXSIMD_WITH_EMULATED=1 -DFUSEMLP_EMULATED_BITS=512)

pybind11_add_module(_cpu NO_EXTRAS csrc/bindings/cpu.cpp)
target_link_libraries(_cpu PRIVATE xsimd)
install(TARGETS _cpu DESTINATION fusemlp)

# Each instruction set gets a module of its own. In a shared one, the linker could keep the
# AVX-512 copy of an inline function that the baseline also calls.
foreach(engine IN LISTS FUSEMLP_ENGINES)
  set(module _engine_${engine})
  pybind11_add_module(${module} NO_EXTRAS
    csrc/bindings/module.cpp csrc/bindings/float32.cpp csrc/bindings/float64.cpp)
  target_include_directories(${module} PRIVATE csrc)
  target_compile_definitions(${module} PRIVATE FUSEMLP_MODULE=${module})
  # The compiler may not fuse a multiply and an add itself: it would do so in one kernel and not in
  # another, and kernels that stand in for each other must give the same bits.
  target_compile_options(${module} PRIVATE ${flags_${engine}} -ffp-contract=off -fno-math-errno
                         -fno-trapping-math -fopenmp-simd -Wall -Wextra)
  # GCC 12 reports its own AVX-512 headers.
  target_compile_options(${module} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_link_libraries(${module} PRIVATE xsimd Threads::Threads)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${module} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS ${module} DESTINATION fusemlp)
endforeach()
