# Settles ABYSSAL_CUDA to ON, OFF or STAND_IN, and readies the compiler.

# As on the host, only the code may fuse a multiply with an add.
set(ABYSSAL_NVCC_FLAGS --extended-lambda --expt-relaxed-constexpr --fmad=false)

set(ABYSSAL_GPU "$CACHE{ABYSSAL_CUDA}")
if(ABYSSAL_GPU AND NOT ABYSSAL_GPU STREQUAL "STAND_IN")
  find_program(NVIDIA_SMI nvidia-smi)
  find_program(NVCC nvcc PATHS /usr/local/cuda/bin)
  if(NVIDIA_SMI AND NVCC)
    execute_process(COMMAND ${NVIDIA_SMI} --query-gpu=compute_cap --format=csv,noheader
                    OUTPUT_VARIABLE capabilities ERROR_QUIET)
    string(REGEX MATCHALL "([89]|1[0-9])\\.[0-9]" capabilities "${capabilities}")
    string(REPLACE "." "" present "${capabilities}")
    list(REMOVE_DUPLICATES present)
  endif()
endif()
if(ABYSSAL_GPU STREQUAL "AUTO")
  set(ABYSSAL_GPU OFF)
  # An nvcc that is too old for the card, or for the host's compiler, must not fail the build.
  if(present)
    list(TRANSFORM present REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE targets)
    execute_process(COMMAND ${NVCC} -std=c++20 ${ABYSSAL_NVCC_FLAGS} ${targets} -c -Isrc -Iinclude
                            src/backend/cuda/kernels/inputs.cu -o ${PROJECT_BINARY_DIR}/probe.o
                    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} RESULT_VARIABLE failed ERROR_VARIABLE why)
    if(failed)
      message(WARNING "There is a GPU, but ${NVCC} can't compile for it: ${why}")
    else()
      set(ABYSSAL_GPU ON)
    endif()
  endif()
endif()

if(NOT ABYSSAL_GPU)
  message(STATUS "Leaving out CUDA, which needs nvcc and a GPU from SM80 on, or ABYSSAL_CUDA=ON")
elseif(NOT ABYSSAL_GPU STREQUAL "STAND_IN")
  set(ABYSSAL_GPU ON)
  # CUDAARCHS, else the GPUs that are here, else all.
  if(DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
  elseif(present)
    set(CMAKE_CUDA_ARCHITECTURES ${present})
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 86-real 89-real 90-real 100-real 120)
  endif()
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin REQUIRED)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2.
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  # The runtime is linked statically, so that a machine without the driver can still use its CPU.
  find_package(CUDAToolkit 12.0 REQUIRED)
endif()
