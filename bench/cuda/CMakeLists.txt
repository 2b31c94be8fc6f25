add_executable(abyssal_gpu_bench families.cpp main.cpp model.cpp operators.cpp products.cpp report.cpp step.cpp)
abyssal_merge_sources(abyssal_gpu_bench)
target_link_libraries(abyssal_gpu_bench PRIVATE abyssal::abyssal abyssal_cuda abyssal_json)
target_compile_options(abyssal_gpu_bench PRIVATE -O1)
# So that the one file runs on a machine with older libraries.
if(NOT ABYSSAL_SANITIZE)
  target_link_options(abyssal_gpu_bench PRIVATE -static-libstdc++ -static-libgcc)
endif()

add_test(NAME gpu_bench_runs
         COMMAND abyssal_gpu_bench small ${PROJECT_SOURCE_DIR}/python/abyssal/_demo)
set(lines "small-families . passed" "small-model . passed" "small-kernels . passed" deepseek_v41 "hot and streamed"
          "link [0-9]" "linear q4_k" "top [0-9]" "sample with top-p" pinned pageable)
list(JOIN lines ".*" lines)
set_tests_properties(gpu_bench_runs PROPERTIES LABELS cuda PASS_REGULAR_EXPRESSION "${lines}")
