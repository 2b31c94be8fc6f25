# The CUDA back end, as objects of the library.

set(kernels
  backend/cuda/kernels/attention.cu
  backend/cuda/kernels/caches.cu
  backend/cuda/kernels/ceilings.cu
  backend/cuda/kernels/compressor.cu
  backend/cuda/kernels/embed.cu
  backend/cuda/kernels/hyper_connections.cu
  backend/cuda/kernels/indexer.cu
  backend/cuda/kernels/inputs.cu
  backend/cuda/kernels/integer_product.cu
  backend/cuda/kernels/plain_attention.cu
  backend/cuda/kernels/plan.cu
  backend/cuda/kernels/product.cu
  backend/cuda/kernels/routing.cu
  backend/cuda/kernels/rows.cu
  backend/cuda/kernels/sample.cu
  backend/cuda/kernels/top_k.cu
  ops/gpu.cu
)
add_library(abyssal_cuda OBJECT ${kernels}
  backend/cuda/ceilings.cpp
  backend/cuda/cuda_backend.cpp
  backend/cuda/device_batch.cpp
  backend/cuda/expansion.cpp
  backend/cuda/experts.cpp
  backend/cuda/nccl_communicator.cpp
  backend/cuda/offload/hot_experts.cpp
  backend/cuda/offload/hot_set.cpp
  backend/cuda/offload/link.cpp
  backend/cuda/offload/offload.cpp
  backend/cuda/offload/rates.cpp
  backend/cuda/offload/streamer.cpp
  backend/cuda/offload/timing.cpp
  backend/cuda/runtime.cpp
  backend/cuda/uploader.cpp
)
set(heavy "/(attention|indexer|integer_product|product|gpu)\\.cu$")
abyssal_merge_sources(abyssal_cuda APART ${heavy})
# The other kernels are merged apart from the host's code, since they have lint rules of their own.
set(light ${kernels})
list(FILTER light EXCLUDE REGEX ${heavy})
set_source_files_properties(${light} PROPERTIES UNITY_GROUP kernels)
target_include_directories(abyssal_cuda PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_sources(abyssal PRIVATE $<TARGET_OBJECTS:abyssal_cuda>)

if(ABYSSAL_GPU STREQUAL "STAND_IN")
  set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/cuda/stand_in stand_in)
  return()
endif()

target_sources(abyssal_cuda PRIVATE backend/cuda/nccl.cpp)
target_link_libraries(abyssal_cuda PUBLIC CUDA::cudart_static)
target_link_libraries(abyssal PRIVATE CUDA::cudart_static)
target_compile_options(abyssal_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${ABYSSAL_NVCC_FLAGS}>")
if(ABYSSAL_TESTS)
  # A spilled register fails the build, as does a call of host code from a kernel.
  target_compile_options(abyssal_cuda PRIVATE
                         $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills --Werror=all-warnings>)
endif()
