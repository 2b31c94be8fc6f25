// What the commands convert, eval, bench and check call.
#include <filesystem>
#include <vector>

#include <nanobind/stl/map.h>

#include "bindings.h"
#include "checkpoint/gguf/naming.h"
#include "checkpoint/gguf/side_files.h"

namespace abyssal::python {
namespace {

using namespace nb::literals;

void bind_convert(nb::module_& module) {
  module.def(
      "convert",
      [](const ModelSource& model, const std::filesystem::path& out, const Options& options,
         const ProgressCallback& progress) {
        convert(model, out, options, interruptible(progress));
      },
      "model"_a, "out"_a, "options"_a, "progress"_a = nb::none(), WithoutGil());
}

void bind_gguf(nb::module_& module) {
  module.def("locate_gguf", gguf::locate);
  module.def("gguf_models_among", gguf::models_among);
  module.def("gguf_siblings", gguf::siblings);
  module.def("gguf_ends_inside_header", gguf::ends_inside_header, WithoutGil());
  module.def(
      "gguf_config",
      [](const std::filesystem::path& path) {
        gguf::Source source(path);
        return gguf::config_file(source, false);
      },
      WithoutGil());
  module.def(
      "gguf_tokenizer_files",
      [](const std::filesystem::path& path) { return gguf::tokenizer_files(gguf::Archive(path)); },
      WithoutGil());
}

void bind_evaluate(nb::module_& module) {
  nb::class_<Comparison>(module, "Comparison")
      .def_ro("reference_perplexity", &Comparison::reference_perplexity)
      .def_ro("kl_divergence", &Comparison::kl_divergence)
      .def_ro("top1_agreement", &Comparison::top1_agreement);

  nb::class_<Evaluation>(module, "Evaluation")
      .def_ro("scored_tokens", &Evaluation::scored_tokens)
      .def_ro("perplexity", &Evaluation::perplexity)
      .def_ro("comparison", &Evaluation::comparison);

  module.def(
      "evaluate",
      [](Engine& engine, const std::vector<Token>& text, int window, std::optional<Token> bos,
         Engine* reference, const ProgressCallback& progress) {
        const EvaluationOptions options{.window = window, .bos = bos, .reference = reference};
        return evaluate(engine, text, options, interruptible(progress));
      },
      "engine"_a, "text"_a, "window"_a, "bos"_a = nb::none(), "reference"_a = nb::none(),
      "progress"_a = nb::none(), WithoutGil());
}

void bind_benchmark(nb::module_& module) {
  nb::enum_<Phase>(module, "Phase")
      .value("PREFILL", Phase::kPrefill)
      .value("DECODE", Phase::kDecode);

  nb::class_<Workload>(module, "Workload").def(nb::init<Phase, int, int, int>());

  nb::class_<OperationProfile>(module, "OperationProfile")
      .def_ro("operation", &OperationProfile::operation)
      .def_ro("calls", &OperationProfile::calls)
      .def_ro("seconds", &OperationProfile::seconds)
      .def_ro("bytes", &OperationProfile::bytes)
      .def_ro("multiply_adds", &OperationProfile::multiply_adds)
      .def_ro("least_seconds", &OperationProfile::least_seconds);

  nb::class_<OperationTrace>(module, "OperationTrace")
      .def_ro("operation", &OperationTrace::operation)
      .def_ro("bytes", &OperationTrace::bytes)
      .def_ro("serial_seconds", &OperationTrace::serial_seconds)
      .def_ro("regions", &OperationTrace::regions);

  nb::class_<Benchmark>(module, "Benchmark")
      .def_static(
          "load",
          [](const ModelSource& model, const Options& options, const ProgressCallback& progress) {
            return Benchmark(model, options, interruptible(progress));
          },
          "model"_a, "options"_a, "progress"_a = nb::none(), WithoutGil())
      .def_prop_ro("info", &Benchmark::info)
      .def_prop_ro("expert_reads", &Benchmark::expert_reads)
      .def("tokens_per_second", &Benchmark::tokens_per_second, WithoutGil())
      .def("profile", &Benchmark::profile, WithoutGil())
      .def("ceiling", &Benchmark::ceiling, WithoutGil())
      .def("trace", &Benchmark::trace, WithoutGil());

  nb::class_<AttentionTiming>(module, "AttentionTiming")
      .def_ro("depth", &AttentionTiming::depth)
      .def_ro("next_n", &AttentionTiming::next_n)
      .def_ro("indexer_seconds", &AttentionTiming::indexer_seconds)
      .def_ro("sparse_seconds", &AttentionTiming::sparse_seconds)
      .def_ro("dense_seconds", &AttentionTiming::dense_seconds)
      .def_ro("indexer_multiply_adds", &AttentionTiming::indexer_multiply_adds);

  module.def(
      "time_attention",
      [](const ModelSource& model, const std::vector<int>& depths, const std::vector<int>& next_n,
         int repeats, const Options& options, const ProgressCallback& progress) {
        return time_attention(model, depths, next_n, repeats, options, interruptible(progress));
      },
      "model"_a, "depths"_a, "next_n"_a, "repeats"_a, "options"_a, "progress"_a = nb::none(),
      WithoutGil());

  nb::class_<Ceilings>(module, "Ceilings")
      .def_ro("read_bytes_per_second", &Ceilings::read_bytes_per_second)
      .def_ro("f32_multiply_adds_per_second", &Ceilings::f32_multiply_adds_per_second)
      .def_ro("int8_multiply_adds_per_second", &Ceilings::int8_multiply_adds_per_second)
      .def_ro("q8_multiply_adds_per_second", &Ceilings::q8_multiply_adds_per_second)
      .def_ro("attention_multiply_adds_per_second", &Ceilings::attention_multiply_adds_per_second)
      .def_ro("bf16_multiply_adds_per_second", &Ceilings::bf16_multiply_adds_per_second);

  nb::class_<CeilingMeter>(module, "CeilingMeter")
      .def(nb::init<const Options&>(), WithoutGil())
      .def("measure", &CeilingMeter::measure, WithoutGil());

  module.def("speed_limit", &speed_limit, WithoutGil());
  module.def("measure_ceilings", &measure_ceilings, "options"_a, WithoutGil());
}

void bind_check(nb::module_& module) {
  nb::class_<CheckResult>(module, "CheckResult")
      .def_ro("kernels", &CheckResult::kernels)
      .def_ro("operation", &CheckResult::operation)
      .def_ro("cases", &CheckResult::cases)
      .def_ro("error", &CheckResult::error)
      .def_ro("tolerance", &CheckResult::tolerance)
      .def_prop_ro("passed", &CheckResult::passed);

  module.def(
      "check_device",
      [](const Options& options, const ProgressCallback& progress) {
        return check_device(options, interruptible(progress));
      },
      "options"_a, "progress"_a = nb::none(), WithoutGil());
}

}  // namespace

void bind_tools(nb::module_& module) {
  bind_convert(module);
  bind_gguf(module);
  bind_evaluate(module);
  bind_benchmark(module);
  bind_check(module);
}

}  // namespace abyssal::python
