#include "bindings.h"

namespace abyssal::python {

void bind_ranks(nb::module_& module) {
  nb::class_<Seat>(module, "Seat")
      .def_ro("rank", &Seat::rank)
      .def_ro("ranks", &Seat::ranks)
      .def_ro("local_rank", &Seat::local_rank)
      .def_ro("local_ranks", &Seat::local_ranks);

  nb::class_<Ranks>(module, "Ranks")
      .def_prop_ro("seat", &Ranks::seat)
      .def_prop_ro("failure",
                   [](const Ranks& ranks) -> std::optional<nb::str> {
                     const std::optional<std::string> failure = ranks.failure();
                     return failure ? std::optional(lenient_str(*failure)) : std::nullopt;
                   })
      .def("suspect", &Ranks::suspect)
      .def("leave", &Ranks::leave, WithoutGil());

  module.def("has_mpi", &has_mpi);
  module.def("join_mpi", &join_mpi, WithoutGil());
  module.def("describe_for_ranks", &describe_for_ranks, nb::arg("model"), nb::arg("options"),
             nb::arg("ranks"), nb::arg("times_disk") = true, WithoutGil());
  module.def(
      "follow",
      [](const ModelSource& model, const Options& options) {
        const ProgressCallback silent;
        follow(model, options, interruptible(silent));
      },
      WithoutGil());
}

}  // namespace abyssal::python
