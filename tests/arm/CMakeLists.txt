add_executable(arm_driver EXCLUDE_FROM_ALL driver.cpp)
target_link_libraries(arm_driver PRIVATE abyssal::abyssal)

add_executable(arm_operations EXCLUDE_FROM_ALL ../cpp/operations_test.cpp)
target_include_directories(arm_operations PRIVATE ${PROJECT_SOURCE_DIR}/src ../cpp)
target_link_libraries(arm_operations PRIVATE abyssal::abyssal skip_log GTest::gtest_main)
target_compile_options(arm_operations PRIVATE -O1)

# Without KleidiAI, the code that calls it is still compiled and linted, against declarations of its two kernels.
if(ABYSSAL_ARM AND NOT KleidiAI_FOUND)
  foreach(kernel qsi8d32p4x4_qai4c32p4x4_8x4_neon_dotprod qsi8d32p4x8_qai4c32p4x8_8x4_neon_i8mm)
    configure_file(kleidiai_kernel.h.in
                   kai/ukernels/matmul/matmul_clamp_f32_qsi8d32p_qai4c32p/kai_matmul_clamp_f32_${kernel}.h)
  endforeach()
  add_library(kleidiai_caller OBJECT ${PROJECT_SOURCE_DIR}/src/backend/cpu/arm/kleidiai.cpp
                                     ${PROJECT_SOURCE_DIR}/src/backend/cpu/instruction_sets.cpp)
  target_include_directories(kleidiai_caller PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(kleidiai_caller SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_definitions(kleidiai_caller PRIVATE ABYSSAL_KLEIDIAI)
  add_dependencies(arm_driver kleidiai_caller)
endif()
