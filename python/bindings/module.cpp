#include <exception>
#include <filesystem>

#include "bindings.h"

namespace abyssal::python {
namespace {

void set_error(const std::exception& cause) {
  const nb::object type = nb::module_::import_("abyssal._errors").attr("Error");
  PyErr_SetObject(type.ptr(), lenient_str(cause.what()).ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    set_error(error);
  } catch (const std::filesystem::filesystem_error& error) {
    set_error(error);
  }
}

}  // namespace
}  // namespace abyssal::python

NB_MODULE(_core, module) {  // NOLINT: the macro fixes the signature.
  // A daemon thread may still hold an engine at exit, which is no leak.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(abyssal::python::translate);
  abyssal::python::bind_ranks(module);
  abyssal::python::bind_structs(module);
  abyssal::python::bind_engine(module);
  abyssal::python::bind_ops(module);
  abyssal::python::bind_tools(module);
  abyssal::python::bind_torch_backend(module);
  abyssal::python::bind_torch_group(module);
}
