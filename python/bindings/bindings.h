// What the parts of the module `abyssal._core` share. Its type stubs are generated from it.
#pragma once

// Every file must see the same casters, so they are all included here.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "abyssal/abyssal.h"

namespace abyssal::python {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using ProgressCallback = std::optional<nb::callable>;

/// Reports to `callback`, which must outlive the result, and lets Ctrl-C stop the work.
inline Progress interruptible(const ProgressCallback& callback) {
  return [&callback](int64_t done, int64_t total) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (callback) (*callback)(done, total);
  };
}

/// Messages quote file names and file contents, which need not be UTF-8.
inline nb::str lenient_str(std::string_view text) {
  const auto size = static_cast<Py_ssize_t>(text.size());
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), size, "backslashreplace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

/// Never empty, and UTF-8 even if the text has lone surrogates.
inline std::string message_of(const nb::python_error& error) {
  const nb::str text(error.value());
  if (nb::len(text) == 0) return nb::inst_name(error.value()).c_str();
  return nb::bytes(text.attr("encode")("utf-8", "backslashreplace")).c_str();
}

/// An object that may be copied and dropped without the GIL.
using Held = std::shared_ptr<nb::object>;
inline Held hold(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* owned) {
            const nb::gil_scoped_acquire gil;
            delete owned;
          }};
}

/// `allowed` is given the last token, or None before the first. It returns the bits as bytes.
Constraint constraint_of(nb::callable allowed);

void bind_structs(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_ranks(nb::module_& module);
void bind_tools(nb::module_& module);
void bind_torch_backend(nb::module_& module);
void bind_torch_group(nb::module_& module);

}  // namespace abyssal::python
