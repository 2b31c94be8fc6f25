# A toolchain file for Debian's g++-aarch64-linux-gnu. An Arm machine uses its own compiler.
if(CMAKE_HOST_SYSTEM_PROCESSOR STREQUAL aarch64)
  return()
endif()

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_EXE_LINKER_FLAGS_INIT -static)  # So that the emulator needs no libraries.

# The host's GoogleTest is for the wrong processor, but Debian's package also has its source.
if(EXISTS /usr/src/googletest)
  set(FETCHCONTENT_SOURCE_DIR_GTEST /usr/src/googletest)
endif()
