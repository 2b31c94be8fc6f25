cmake_minimum_required(VERSION 3.24)
project(abyssal VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "An inference engine for the DeepSeek family of language models")

option(ABYSSAL_TESTS "Build the tests, the fuzzers and the example" OFF)
option(ABYSSAL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(ABYSSAL_LIBFUZZER "Drive the fuzzers with libFuzzer (needs Clang)" OFF)
set(ABYSSAL_CUDA AUTO CACHE STRING
    "Build the CUDA back end: ON, OFF, AUTO where there is a GPU, or STAND_IN to test it without one")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/flags.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
add_subdirectory(src)

if(SKBUILD)
  add_subdirectory(python)
else()
  include(cmake/install.cmake)
endif()

if(ABYSSAL_TESTS)
  enable_testing()
  add_subdirectory(examples/cpp)
  add_subdirectory(tests/arm)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  if(ABYSSAL_GPU)
    add_subdirectory(bench/cuda)
    add_subdirectory(tests/cuda)
  endif()
endif()
