include(GoogleTest)

# Every GoogleTest program links this.
add_library(skip_log OBJECT skip_log.cpp)
target_link_libraries(skip_log PUBLIC GTest::gtest)
target_compile_options(skip_log PRIVATE -O0)

if(ABYSSAL_SANITIZE_THREADS)
  include(threads.cmake)
  return()
endif()

add_executable(abyssal_tests
  allocation_counter.cpp
  attention_kind_test.cpp
  batching_test.cpp
  cache_test.cpp
  constraint_test.cpp
  decoder_test.cpp
  disk_cache_test.cpp
  disk_experts_test.cpp
  draft_tuner_test.cpp
  engine_test.cpp
  engram_test.cpp
  expert_cache_test.cpp
  faulty_disk.cpp
  integer_attention_test.cpp
  lookup_test.cpp
  mapped_weights_test.cpp
  numa_test.cpp
  numbers_test.cpp
  operations_test.cpp
  ops_test.cpp
  page_pool_test.cpp
  prefix_cache_test.cpp
  quantize_test.cpp
  read_buffer_test.cpp
  resident_memory_test.cpp
  rope_test.cpp
  router_test.cpp
  sampler_test.cpp
  scheduler_property_test.cpp
  scheduler_test.cpp
  shortlist_test.cpp
  sliding_pages_test.cpp
  stop_tokens_test.cpp
  system_test.cpp
  thread_pool_test.cpp
  threads_test.cpp
  tiny_engine.cpp
  top_k_test.cpp
  v4_engine_test.cpp
)
abyssal_merge_sources(abyssal_tests APART "allocation_counter|operations_test")
target_include_directories(abyssal_tests PRIVATE ${PROJECT_SOURCE_DIR}/src .)
target_link_libraries(abyssal_tests PRIVATE abyssal::abyssal abyssal_json skip_log GTest::gtest_main)
target_link_options(abyssal_tests PRIVATE -Wl,--wrap=pread,--wrap=pwrite)  # For faulty_disk.cpp.
target_compile_options(abyssal_tests PRIVATE -O1)  # Builds in half the time.

# Under the sanitizers, the stand-ins alone would take longer than all the rest.
if(ABYSSAL_X86 AND NOT ABYSSAL_SANITIZE)
  target_sources(abyssal_tests PRIVATE stand_in/avx512_kernels.cpp stand_in/vnni_kernels.cpp)
  set_source_files_properties(stand_in/avx512_kernels.cpp stand_in/vnni_kernels.cpp PROPERTIES
                              COMPILE_OPTIONS "${ABYSSAL_AVX2_FLAGS};-Wno-psabi")
endif()
if(ABYSSAL_SANITIZE)
  target_compile_definitions(abyssal_tests PRIVATE ABYSSAL_SANITIZE)
endif()
if(TARGET abyssal_kernels)
  add_test(NAME kernels_share_no_code
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:abyssal_kernels>"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/kernel_symbols.cmake)
endif()

gtest_discover_tests(abyssal_tests DISCOVERY_TIMEOUT 60)
