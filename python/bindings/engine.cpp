#include <nanobind/ndarray.h>

#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"

namespace abyssal::python {
namespace {

using namespace nb::literals;
using FloatRows = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

Engine load(const ModelSource& model, const Options& options, const ProgressCallback& progress) {
  return Engine(model, options, interruptible(progress));
}

// A result would be lost to a Ctrl-C that came during the step, and with it the tokens of requests
// that the Ctrl-C was not meant for. A list that the caller already holds keeps them.
void step_into(Engine& engine, nb::typed<nb::list, Event> events) {
  std::vector<Event> produced;
  {
    const nb::gil_scoped_release released;
    produced = engine.step();
  }
  for (Event& event : produced) events.append(std::move(event));
}

template <auto kMethod>
FloatRows logits(Engine& engine, const std::vector<Token>& tokens) {
  using Values = std::vector<float>;
  auto values = std::make_unique<Values>();
  {
    const nb::gil_scoped_release released;
    const ProgressCallback silent;
    *values = (engine.*kMethod)(tokens, interruptible(silent));
  }
  const nb::capsule owner(values.get(), [](void* owned) noexcept {
    std::default_delete<Values>()(static_cast<Values*>(owned));
  });
  const auto vocab_size = static_cast<size_t>(engine.info().architecture.vocab_size);
  const size_t rows = values->size() / vocab_size;
  return FloatRows(values.release()->data(), {rows, vocab_size}, owner);
}

}  // namespace

Constraint constraint_of(nb::callable allowed) {
  return [shared = hold(std::move(allowed))](std::span<const Token> generated,
                                             std::span<uint32_t> words) {
    const nb::gil_scoped_acquire gil;
    try {
      const auto last = generated.empty() ? std::nullopt : std::optional(generated.back());
      nb::bytes bits;
      if (!nb::try_cast((*shared)(last), bits) || bits.size() != words.size_bytes())
        throw Error("a constraint must return " + std::to_string(words.size_bytes()) + " bytes");
      std::memcpy(words.data(), bits.data(), bits.size());
    } catch (const nb::python_error& error) {
      const std::string message = message_of(error);  // First, since it runs Python.
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();  // For after the step.
      throw Error(message);
    }
  };
}

void bind_engine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine", nb::is_weak_referenceable())
      .def_static("load", &load, "model"_a, "options"_a, "progress"_a = nb::none(), WithoutGil())
      .def_prop_ro("info", &Engine::info)
      .def_prop_ro("idle", &Engine::idle)
      .def_prop_ro("failure", [](const Engine& engine) { return lenient_str(engine.failure()); })
      .def_prop_ro("occupancy", &Engine::occupancy)
      .def_prop_ro("expert_reads", &Engine::expert_reads)
      .def_prop_ro("expert_shares", &Engine::expert_shares)
      .def_prop_ro("disk_cache_totals", &Engine::disk_cache_totals)
      .def("flush_disk_cache", &Engine::flush_disk_cache, WithoutGil())
      .def("check", &Engine::check, "request"_a)
      .def("submit", &Engine::submit, "request"_a)
      .def("step_into", &step_into, "events"_a)
      .def("cancel", &Engine::cancel, "request"_a)
      .def("pause", &Engine::pause, "request"_a, "keep"_a = false)
      .def("resume", &Engine::resume, "request"_a)
      .def("set_priority", &Engine::set_priority, "request"_a, "priority"_a)
      .def("logits", &logits<&Engine::logits>, "tokens"_a)
      .def("draft_logits", &logits<&Engine::draft_logits>, "tokens"_a);

  module.def("describe", &describe, "model"_a, "options"_a, WithoutGil());
  module.def("require_fit", nb::overload_cast<const ModelSource&, const Options&>(&require_fit),
             "model"_a, "options"_a, WithoutGil());
  module.def("shape_names", &shape_names);
  module.def("version", &version);
}

}  // namespace abyssal::python
