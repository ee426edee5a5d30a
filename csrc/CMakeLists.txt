# The compiler says what the target is. CMake's own variable may name the host, as on a Mac.
include(CheckCXXSymbolExists)
list(LENGTH CMAKE_OSX_ARCHITECTURES architectures)
if(architectures GREATER 1)
  message(FATAL_ERROR "Each architecture has its own engines, so build one wheel for each.")
endif()
check_cxx_symbol_exists(__x86_64__ cstddef FUSEMLP_TARGETS_X86_64)
if(FUSEMLP_TARGETS_X86_64)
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

include_directories(.)
include_directories(SYSTEM "${FUSEMLP_HEADERS}")
# The compiler may not fuse a multiply and an add itself: it would do so in one kernel and not in
# another, and kernels that stand in for each other must give the same bits.
set(options -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd -Wall -Wextra)
set(light_optimization -O1)
if(MSVC)
  # clang-cl takes GCC's options only behind this prefix. Its own -Wall means -Weverything.
  foreach(flags options light_optimization flags_avx2 flags_avx512)
    list(TRANSFORM ${flags} PREPEND /clang:)
  endforeach()
  list(APPEND options /bigobj)
elseif(MINGW)
  # GCC does not align the stack for vectors of over 16 bytes on Windows.
  list(APPEND options -Wa,-mbig-obj $<$<CXX_COMPILER_ID:GNU>:-Wa,-muse-unaligned-vector-move>)
  add_link_options(-static -s)
endif()
add_compile_options(${options})
# The kernels unroll and vectorise their own loops, so -O3 would only slow the build.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

Python_add_library(cpu MODULE WITH_SOABI bindings/cpu.cpp)
install(TARGETS cpu DESTINATION fusemlp/_engine)

# Parsing xsimd takes longer than compiling most files, so each of these groups is one unit.
set(CMAKE_UNITY_BUILD ON)
file(GLOB portable_sources CONFIGURE_DEPENDS parallel/*.cpp engine/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cpp optim/*.cpp)
file(GLOB layer_sources CONFIGURE_DEPENDS layers/*.cpp)
foreach(group portable kernel layer)
  set_source_files_properties(${${group}_sources} PROPERTIES UNITY_GROUP ${group})
endforeach()
set_source_files_properties(kernels/integer_product.cpp kernels/quantized.cpp PROPERTIES UNITY_GROUP layer)
set_source_files_properties(layers/head.cpp PROPERTIES UNITY_GROUP kernel)

# What does not depend on the instruction set is compiled once.
add_library(portable OBJECT bindings/module.cpp ${portable_sources})
set_target_properties(portable PROPERTIES UNITY_BUILD_MODE GROUP)
# Optimising pybind11's templates any further takes seconds, and gains nanoseconds.
set_source_files_properties(bindings/module.cpp PROPERTIES COMPILE_OPTIONS ${light_optimization})
target_link_libraries(portable PUBLIC Python::Module Threads::Threads ${CMAKE_DL_LIBS})
if(OpenMP_CXX_FOUND)
  target_link_libraries(portable PUBLIC OpenMP::OpenMP_CXX)
endif()

# Each instruction set gets a module of its own. In a shared one, the linker could keep the
# AVX-512 copy of an inline function that the baseline also calls.
foreach(engine IN LISTS FUSEMLP_ENGINES)
  Python_add_library(${engine} MODULE WITH_SOABI ${kernel_sources} ${layer_sources})
  set_target_properties(${engine} PROPERTIES OUTPUT_NAME native LIBRARY_OUTPUT_DIRECTORY ${engine}
                        ARCHIVE_OUTPUT_DIRECTORY ${engine} UNITY_BUILD_MODE GROUP)
  # GCC 12 reports its own AVX-512 headers.
  target_compile_options(${engine} PRIVATE ${flags_${engine}}
    $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  target_link_libraries(${engine} PRIVATE portable xsimd)
  install(TARGETS ${engine} DESTINATION fusemlp/_engine/${engine})
endforeach()
