add_executable(arm_driver EXCLUDE_FROM_ALL driver.cpp)
target_link_libraries(arm_driver PRIVATE abyssal::abyssal)

add_executable(arm_operations EXCLUDE_FROM_ALL ../cpp/operations_test.cpp)
target_include_directories(arm_operations PRIVATE ${PROJECT_SOURCE_DIR}/src ../cpp)
target_link_libraries(arm_operations PRIVATE abyssal::abyssal GTest::gtest_main)
target_compile_options(arm_operations PRIVATE -O1)
