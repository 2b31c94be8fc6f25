# Compiles the CUDA back end for the host, against this folder's two headers instead of the real ones.

find_path(CUTE_INCLUDE_DIR cute/layout.hpp PATH_SUFFIXES cutlass_library/source/include REQUIRED)
find_package(CUDAToolkit REQUIRED)  # CuTe includes its headers.

# The emulator's own arithmetic needs no checking, and is most of the time.
add_library(stand_in_tensor_cores OBJECT tensor_cores.cpp)
target_include_directories(stand_in_tensor_cores PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(stand_in_tensor_cores SYSTEM PRIVATE ${CUTE_INCLUDE_DIR}
                           ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_INCLUDE_DIRS}/cccl)
set_source_files_properties(tensor_cores.cpp machine.cpp TARGET_DIRECTORY abyssal_cuda stand_in_tensor_cores
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")

target_sources(abyssal_cuda PRIVATE cuda_runtime.cpp machine.cpp nccl.cpp)
target_include_directories(abyssal_cuda BEFORE PUBLIC .)
target_compile_options(abyssal_cuda PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas)
target_compile_definitions(abyssal_cuda INTERFACE ABYSSAL_STAND_IN)
target_sources(abyssal PRIVATE $<TARGET_OBJECTS:stand_in_tensor_cores>)
