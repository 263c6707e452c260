cmake_minimum_required(VERSION 3.20)
project(gpustream LANGUAGES CXX)

option(GPUSTREAM_PYTHON "Build the Python extension" ON)
option(GPUSTREAM_TESTS "Build the C++ tests" OFF)
option(GPUSTREAM_BENCHMARKS "Build the C++ benchmarks" OFF)
set(GPUSTREAM_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -fno-plt)
if(GPUSTREAM_SANITIZE)
  add_compile_options(-fsanitize=${GPUSTREAM_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${GPUSTREAM_SANITIZE})
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

# Only CUDA's headers are needed, and NVIDIA's nvidia-cuda-runtime wheel has them.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(';'.join(sys.path), end='')"
  OUTPUT_VARIABLE python_path)
find_path(GPUSTREAM_CUDA_INCLUDE cudaTypedefs.h
  HINTS ${python_path} PATH_SUFFIXES nvidia/cu13/include nvidia/cuda_runtime/include)
if(NOT GPUSTREAM_CUDA_INCLUDE)
  message(FATAL_ERROR "CUDA's headers are missing: pip install nvidia-cuda-runtime==13.0.96")
endif()
add_library(gpustream_headers INTERFACE)
target_include_directories(gpustream_headers INTERFACE src/cpp)
target_include_directories(gpustream_headers SYSTEM INTERFACE "${GPUSTREAM_CUDA_INCLUDE}")
target_link_libraries(gpustream_headers INTERFACE Threads::Threads)

file(GLOB core_sources CONFIGURE_DEPENDS src/cpp/driver/*.cpp src/cpp/sharing/*.cpp
  src/cpp/stream/*.cpp src/cpp/memory/*.cpp src/cpp/memory/*/*.cpp src/cpp/kernels/*.cpp
  src/cpp/bench/*.cpp src/cpp/interop/*.cpp)
add_library(gpustream_core OBJECT ${core_sources})
target_link_libraries(gpustream_core PUBLIC gpustream_headers ${CMAKE_DL_LIBS})
# One translation unit a library builds several times faster. So file-local names must be unique.
set_target_properties(gpustream_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_subdirectory(src/cpp/sim)

if(GPUSTREAM_PYTHON)
  find_package(pybind11 CONFIG REQUIRED HINTS ${python_path})
  file(GLOB binding_sources CONFIGURE_DEPENDS src/cpp/bindings/*.cpp)
  pybind11_add_module(_core NO_EXTRAS ${binding_sources})
  target_link_libraries(_core PRIVATE gpustream_core)
  set_target_properties(_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  install(TARGETS _core DESTINATION gpustream)
  add_subdirectory(src/cpp/preload)
  if(SKBUILD)
    install(FILES src/python/gpustream_run.pth DESTINATION .)
  endif()
endif()
if(GPUSTREAM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(GPUSTREAM_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
