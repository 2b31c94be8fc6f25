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
  bindings/torch_group.cpp
)
abyssal_merge_sources(_core)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE abyssal::abyssal abyssal_json)
# For an MPI in its own prefix. As a RUNPATH, it would hide conda's newer libstdc++, which PyTorch needs.
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)

nanobind_add_stub(_core_stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)

install(TARGETS _core LIBRARY DESTINATION abyssal)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION abyssal)
