add_executable(abyssal_cuda_tests
  ../cpp/tiny_engine.cpp
  engine_test.cpp
  offload_books_test.cpp
  operations_test.cpp
  operators_test.cpp
  replay_test.cpp
)
if(ABYSSAL_GPU STREQUAL "STAND_IN")
  target_sources(abyssal_cuda_tests PRIVATE cards_test.cpp offload_test.cpp stand_in_test.cpp)
endif()
abyssal_merge_sources(abyssal_cuda_tests)
target_include_directories(abyssal_cuda_tests PRIVATE ../cpp ${PROJECT_SOURCE_DIR}/bench/cuda)
target_link_libraries(abyssal_cuda_tests PRIVATE abyssal::abyssal abyssal_cuda skip_log GTest::gtest_main)
target_compile_options(abyssal_cuda_tests PRIVATE -O1)

# One process for each file's suite, since each process runs the self-check.
foreach(suite Operations GpuKernels GpuEngine GpuOperators Replay HotSet Split Cards Offload StandIn)
  if(ABYSSAL_GPU STREQUAL "STAND_IN" OR NOT suite MATCHES "Cards|Offload|StandIn")
    add_test(NAME ${suite} COMMAND abyssal_cuda_tests --gtest_filter=${suite}*:*/${suite}.*)
    set_tests_properties(${suite} PROPERTIES LABELS cuda FAIL_REGULAR_EXPRESSION "Running 0 tests")
  endif()
endforeach()
