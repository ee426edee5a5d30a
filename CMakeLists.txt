cmake_minimum_required(VERSION 3.26...4.0)
project(fusemlp LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# On Windows, a module then needs no library that Python does not come with.
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)

if(CMAKE_CROSSCOMPILING)
  # Python_EXECUTABLE is the host's, and Python_INCLUDE_DIR and Python_LIBRARY are the target's.
  find_package(Python REQUIRED COMPONENTS Development.Module)
  set(Python_SOABI "${SKBUILD_SOABI}")
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(Threads REQUIRED)
# On macOS and Windows, each package brings its own OpenMP runtime, and two in one process crash.
if(LINUX)
  find_package(OpenMP COMPONENTS CXX)
endif()

# pip installs the build's requirements in a new folder each time. Copies of their headers keep
# their place and their dates, so a second `pip install` compiles only what has changed.
set(FUSEMLP_HEADERS "${PROJECT_BINARY_DIR}/include")
function(copy_headers name package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ${package}; print(${package}.get_include().replace(chr(92), '/'))"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -E copy_directory_if_different "${folder}/${name}" "${FUSEMLP_HEADERS}/${name}"
    COMMAND_ERROR_IS_FATAL ANY)
endfunction()

copy_headers(pybind11 pybind11)
find_package(xsimd 14 CONFIG QUIET)
if(NOT xsimd_FOUND)
  copy_headers(xsimd pythran)
  add_library(xsimd INTERFACE)
endif()

# The objects lie in a subfolder, where a new build environment leaves them alone.
add_subdirectory(csrc)
