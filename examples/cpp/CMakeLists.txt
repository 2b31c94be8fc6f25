cmake_minimum_required(VERSION 3.24)
project(abyssal_example LANGUAGES CXX)

if(NOT TARGET abyssal::abyssal)
  find_package(abyssal REQUIRED)
endif()

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE abyssal::abyssal)
