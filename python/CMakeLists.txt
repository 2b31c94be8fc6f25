find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  bindings/engine.cpp
  bindings/module.cpp
  bindings/ops.cpp
  bindings/ranks.cpp
  bindings/structs.cpp
  bindings/tools.cpp
)
target_link_libraries(_core PRIVATE abyssal::abyssal)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)  # For an MPI in its own prefix.

install(TARGETS _core LIBRARY DESTINATION abyssal)
