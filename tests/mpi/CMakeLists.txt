add_executable(abyssal_mpi_tests ../cpp/tiny_engine.cpp ranks_test.cpp)
abyssal_merge_sources(abyssal_mpi_tests)
target_include_directories(abyssal_mpi_tests PRIVATE ${PROJECT_SOURCE_DIR}/src ../cpp)
target_link_libraries(abyssal_mpi_tests PRIVATE abyssal::abyssal skip_log)
target_compile_options(abyssal_mpi_tests PRIVATE -O1)

foreach(suite ThreeRanks Laggard)
  add_test(NAME ${suite} COMMAND ${MPIEXEC_EXECUTABLE} -n 3 -host localhost:3 --bind-to none
                                 $<TARGET_FILE:abyssal_mpi_tests> --gtest_filter=${suite}.*)
  # Open MPI leaks.
  set_tests_properties(${suite} PROPERTIES FAIL_REGULAR_EXPRESSION "FAILED;Running 0 tests" ENVIRONMENT
      "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;ASAN_OPTIONS=detect_leaks=0")
endforeach()
# That job fails, as it should.
set_tests_properties(Laggard PROPERTIES PASS_REGULAR_EXPRESSION "rank 0 was told")
