# PyPI's nlohmann-json holds the headers but no CMake package, so this file supplies one. It expects
# site-packages on CMAKE_PREFIX_PATH, where scikit-build-core puts it.
find_path(nlohmann_json_headers nlohmann/json.hpp
  PATH_SUFFIXES nlohmann_json/include
  NO_CACHE REQUIRED
)
if(NOT TARGET nlohmann_json::nlohmann_json)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${nlohmann_json_headers}")
endif()
