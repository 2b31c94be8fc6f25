add_executable(abyssal_sums sums.cpp)
target_include_directories(abyssal_sums PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(abyssal_sums PRIVATE abyssal::abyssal)
