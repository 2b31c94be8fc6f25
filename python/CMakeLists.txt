find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  bindings/engine.cpp
  bindings/module.cpp
  bindings/ops.cpp
  bindings/ranks.cpp
  bindings/structs.cpp
  bindings/tools.cpp
  bindings/torch_backend.cpp
  bindings/torch_job.cpp
)
abyssal_merge_sources(_core)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)  # For the last three.
target_link_libraries(_core PRIVATE abyssal::abyssal nlohmann_json::nlohmann_json)
# For an MPI in its own prefix. As a RUNPATH, it would hide conda's newer libstdc++, which PyTorch needs.
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)

install(TARGETS _core LIBRARY DESTINATION abyssal)
