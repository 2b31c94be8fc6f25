// The plain data of options.h, request.h and info.h.
#include "bindings.h"
#include "load/settings.h"

namespace abyssal::python {
namespace {

using namespace nb::literals;

// It holds no Python object, since options are copied and destroyed without the GIL.
std::vector<int32_t> classes_of_tokens(const std::filesystem::path& folder) {
  const nb::gil_scoped_acquire gil;
  return nb::cast<std::vector<int32_t>>(
      nb::module_::import_("abyssal._text.token_classes").attr("of_folder")(folder));
}

void bind_options(nb::module_& module) {
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<std::string, std::optional<int>>(), "name"_a, "layers"_a = nb::none());

  nb::class_<Options> options(module, "Options");
  options
      .def("__init__",
           [](Options* self) { (new (self) Options)->token_classes = classes_of_tokens; })
      .def("__copy__", [](const Options& original) { return original; })
      .def_rw("ranks", &Options::ranks, nb::arg().none());
  for_each_option([&](const char* name, auto field, Across) { options.def_rw(name, field); });
}

void bind_request(nb::module_& module) {
  nb::class_<Sampling>(module, "Sampling")
      .def_rw("temperature", &Sampling::temperature)
      .def_rw("top_k", &Sampling::top_k)
      .def_rw("top_p", &Sampling::top_p)
      .def_rw("min_p", &Sampling::min_p)
      .def_rw("repetition_penalty", &Sampling::repetition_penalty)
      .def_rw("presence_penalty", &Sampling::presence_penalty)
      .def_rw("frequency_penalty", &Sampling::frequency_penalty)
      .def_rw("seed", &Sampling::seed)
      .def_rw("logit_bias", &Sampling::logit_bias);

  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def("__copy__", [](const Request& request) { return request; })
      .def_rw("prompt", &Request::prompt)
      .def_rw("max_tokens", &Request::max_tokens)
      .def_ro("sampling", &Request::sampling)
      .def_rw("ignore_eos", &Request::ignore_eos)
      .def_rw("stop_token_ids", &Request::stop_token_ids)
      .def_rw("logprobs", &Request::logprobs)
      .def_rw("prompt_logprobs", &Request::prompt_logprobs)
      .def_rw("cache_salt", &Request::cache_salt)
      .def("constrain", [](Request& request, nb::callable allowed) {
        request.constraint = constraint_of(std::move(allowed));
      });
}

void bind_event(nb::module_& module) {
  nb::enum_<FinishReason>(module, "FinishReason")
      .value("NONE", FinishReason::kNone)
      .value("STOP", FinishReason::kStop)
      .value("LENGTH", FinishReason::kLength)
      .value("ERROR", FinishReason::kError);

  nb::class_<TokenLogprob>(module, "TokenLogprob")
      .def_ro("token", &TokenLogprob::token)
      .def_ro("logprob", &TokenLogprob::logprob);

  nb::class_<Logprobs>(module, "Logprobs")
      .def_ro("chosen", &Logprobs::chosen)
      .def_ro("best", &Logprobs::best);

  nb::class_<Event>(module, "Event")
      .def_ro("request", &Event::request)
      .def_ro("token", &Event::token)
      .def_ro("logprobs", &Event::logprobs)
      .def_ro("finish_reason", &Event::finish_reason)
      .def_ro("draft", &Event::draft)
      .def_ro("draft_accepted", &Event::draft_accepted)
      .def_ro("cached_tokens", &Event::cached_tokens)
      .def_ro("prompt_logprobs", &Event::prompt_logprobs)
      .def_ro("constraint_failed", &Event::constraint_failed)
      .def_prop_ro("error", [](const Event& event) { return lenient_str(event.error); });
}

void bind_info(nb::module_& module) {
  nb::class_<Architecture>(module, "Architecture")
      .def_ro("model_type", &Architecture::model_type)
      .def_ro("attention", &Architecture::attention)
      .def_ro("layers", &Architecture::layers)
      .def_ro("moe_layers", &Architecture::moe_layers)
      .def_ro("hidden_size", &Architecture::hidden_size)
      .def_ro("heads", &Architecture::heads)
      .def_ro("routed_experts", &Architecture::routed_experts)
      .def_ro("experts_per_token", &Architecture::experts_per_token)
      .def_ro("vocab_size", &Architecture::vocab_size)
      .def_ro("max_positions", &Architecture::max_positions)
      .def_ro("parameters", &Architecture::parameters)
      .def_ro("active_parameters", &Architecture::active_parameters);

  nb::class_<MemoryPlan>(module, "MemoryPlan")
      .def_ro("weights", &MemoryPlan::weights)
      .def_ro("cache_windows", &MemoryPlan::cache_windows)
      .def_ro("cache_per_token", &MemoryPlan::cache_per_token)
      .def_ro("cache", &MemoryPlan::cache)
      .def_ro("scratch", &MemoryPlan::scratch)
      .def_ro("total", &MemoryPlan::total)
      .def_ro("available", &MemoryPlan::available)
      .def_ro("weights_read_per_token", &MemoryPlan::weights_read_per_token)
      .def_ro("host_weights", &MemoryPlan::host_weights)
      .def_ro("host_available", &MemoryPlan::host_available)
      .def_ro("disk_weights", &MemoryPlan::disk_weights)
      .def_ro("expert_cache", &MemoryPlan::expert_cache)
      .def_ro("disk_tables", &MemoryPlan::disk_tables)
      .def_ro("hot_experts", &MemoryPlan::hot_experts);

  nb::class_<DiskForecast>(module, "DiskForecast")
      .def_ro("hit_rate", &DiskForecast::hit_rate)
      .def_ro("bytes_per_second", &DiskForecast::bytes_per_second)
      .def_ro("is_measured", &DiskForecast::is_measured)
      .def_ro("tokens_per_second", &DiskForecast::tokens_per_second);

  nb::class_<ExpertReads>(module, "ExpertReads")
      .def_ro("hits", &ExpertReads::hits)
      .def_ro("misses", &ExpertReads::misses)
      .def_ro("guessed", &ExpertReads::guessed)
      .def_ro("missed_bytes", &ExpertReads::missed_bytes)
      .def_ro("bytes", &ExpertReads::bytes)
      .def_ro("seconds_waited", &ExpertReads::seconds_waited);

  nb::class_<ExpertShares>(module, "ExpertShares")
      .def_ro("hot_choices", &ExpertShares::hot_choices)
      .def_ro("streamed_choices", &ExpertShares::streamed_choices)
      .def_ro("cpu_choices", &ExpertShares::cpu_choices)
      .def_ro("streamed_bytes", &ExpertShares::streamed_bytes)
      .def_ro("swapped_bytes", &ExpertShares::swapped_bytes)
      .def_ro("pinned_bytes", &ExpertShares::pinned_bytes)
      .def_ro("link_bytes_per_second", &ExpertShares::link_bytes_per_second);

  nb::class_<DiskCacheTotals>(module, "DiskCacheTotals")
      .def_ro("restored_tokens", &DiskCacheTotals::restored_tokens)
      .def_ro("read_bytes", &DiskCacheTotals::read_bytes)
      .def_ro("read_seconds", &DiskCacheTotals::read_seconds)
      .def_ro("written_bytes", &DiskCacheTotals::written_bytes)
      .def_ro("damaged_entries", &DiskCacheTotals::damaged_entries)
      .def_ro("failed_writes", &DiskCacheTotals::failed_writes);

  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("architecture", &ModelInfo::architecture)
      .def_ro("weights", &ModelInfo::weights)
      .def_ro("cache", &ModelInfo::cache)
      .def_ro("kernels", &ModelInfo::kernels)
      .def_ro("converted", &ModelInfo::converted)
      .def_ro("threads", &ModelInfo::threads)
      .def_ro("prefill_chunk", &ModelInfo::prefill_chunk)
      .def_ro("max_context", &ModelInfo::max_context)
      .def_ro("max_sequences", &ModelInfo::max_sequences)
      .def_ro("draft_tokens", &ModelInfo::draft_tokens)
      .def_ro("lookup_tokens", &ModelInfo::lookup_tokens)
      .def_ro("draft_layer", &ModelInfo::draft_layer)
      .def_ro("prefix_cache", &ModelInfo::prefix_cache)
      .def_ro("device", &ModelInfo::device)
      .def_ro("streams_experts", &ModelInfo::streams_experts)
      .def_ro("cpu_expert_layers", &ModelInfo::cpu_expert_layers)
      .def_ro("ranks", &ModelInfo::ranks)
      .def_ro("fits", &ModelInfo::fits)
      .def_ro("step_tokens", &ModelInfo::step_tokens)
      .def_ro("memory", &ModelInfo::memory)
      .def_ro("disk", &ModelInfo::disk)
      .def_ro("stop_token_ids", &ModelInfo::stop_token_ids)
      .def_ro("default_sampling", &ModelInfo::default_sampling);

  nb::class_<Occupancy>(module, "Occupancy")
      .def_ro("running", &Occupancy::running)
      .def_ro("waiting", &Occupancy::waiting)
      .def_ro("pages", &Occupancy::pages)
      .def_ro("used_pages", &Occupancy::used_pages)
      .def_ro("cached_pages", &Occupancy::cached_pages)
      .def_ro("preemptions", &Occupancy::preemptions);
}

}  // namespace

void bind_structs(nb::module_& module) {
  bind_options(module);
  bind_request(module);
  bind_event(module);
  bind_info(module);
}

}  // namespace abyssal::python
