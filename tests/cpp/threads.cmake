# The tests in which threads meet, for ThreadSanitizer.
add_executable(abyssal_thread_tests
  disk_cache_test.cpp disk_experts_test.cpp engram_test.cpp faulty_disk.cpp operations_test.cpp thread_pool_test.cpp threads_test.cpp
  tiny_engine.cpp)
abyssal_merge_sources(abyssal_thread_tests APART operations_test)
target_include_directories(abyssal_thread_tests PRIVATE ${PROJECT_SOURCE_DIR}/src .)
target_link_libraries(abyssal_thread_tests PRIVATE abyssal::abyssal abyssal_json skip_log GTest::gtest_main)
target_link_options(abyssal_thread_tests PRIVATE -Wl,--wrap=pread,--wrap=pwrite)
target_compile_definitions(abyssal_thread_tests PRIVATE ABYSSAL_SANITIZE)

if(ABYSSAL_X86)
  set(sanitized_kernels avx2)
else()
  set(sanitized_kernels neon)
endif()
gtest_discover_tests(abyssal_thread_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
  TEST_FILTER "ThreadPool.*:Threads.*:DiskExperts.*:DiskCacheThreads.*:*IgnoresTheThreadCount*"
  PROPERTIES ENVIRONMENT ABYSSAL_ISA=${sanitized_kernels} LABELS threads)
