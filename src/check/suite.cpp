#include "check/suite.h"

#include <cmath>
#include <limits>

#include "backend/reference/reference_backend.h"
#include "check/cases.h"

namespace abyssal::check {

std::vector<Operation> operations() {
  std::vector<Operation> all;
  add_row_operations(all);
  add_product_operations(all);
  add_attention_operations(all);
  add_indexer_operations(all);
  add_compressor_operations(all);
  add_stream_operations(all);
  add_sampling_operations(all);
  return all;
}

void reserve(Backend& backend) {
  backend.reserve({.rows = 700,
                   .context = 2048,
                   .input_width = 4096,
                   .hidden_width = 2048,
                   .experts = 64,
                   .experts_per_token = 6,
                   .record_width = 576,
                   .expanded_width = 512,
                   .indexed = true,
                   .stream_width = 128,
                   .mix_width = StreamSpec{kMaxStreams}.mix_width(),
                   .window = 128});
}

double distance(const Outcome& expected, const Outcome& actual) {
  double worst = 0;
  for (size_t row = 0; row < expected.values.size(); row += expected.width) {
    double error = 0;
    double size = 0;
    for (size_t i = row; i < row + expected.width; ++i) {
      const double wanted = expected.values[i];
      if (wanted == actual.values[i] ? std::isinf(wanted)
                                     : std::isnan(wanted) && std::isnan(actual.values[i]))
        continue;
      if (!std::isfinite(wanted) || !std::isfinite(actual.values[i]))
        return std::numeric_limits<double>::infinity();
      error += (actual.values[i] - wanted) * (actual.values[i] - wanted);
      size += wanted * wanted;
    }
    if (error > 0) worst = std::max(worst, std::sqrt(error / size));
  }
  return worst;
}

std::vector<CheckResult> run(const Operation& operation, std::vector<Backend*> backends,
                             int threads) {
  std::erase_if(backends, [&](Backend* backend) {
    return !operation.applies_to(*backend) ||
           (operation.common_to_hosts && dynamic_cast<HostBackend*>(backend) != nullptr);
  });
  const auto rounding_of = [](const Backend& backend) { return backend.capabilities().rounding; };
  std::deque<ReferenceBackend> references;
  for (const Backend* backend : backends) {
    if (std::ranges::count(references, rounding_of(*backend), rounding_of) == 0)
      reserve(references.emplace_back(threads, rounding_of(*backend)));
  }
  std::vector<CheckResult> results;
  results.reserve(backends.size());
  for (const Backend* backend : backends) {
    results.push_back({backend->capabilities().name, operation.name,
                       static_cast<int>(operation.cases.size()), 0,
                       operation.tolerance_for(*backend)});
  }
  for (const Case& problem : operation.cases) {
    for (Backend& reference : references) {
      std::optional<Outcome> expected;
      for (size_t i = 0; i < backends.size(); ++i) {
        if (rounding_of(*backends[i]) != rounding_of(reference)) continue;
        if (!expected) expected = problem(reference);
        results[i].error = std::max(results[i].error, distance(*expected, problem(*backends[i])));
      }
    }
  }
  return results;
}

std::optional<std::string> fails_quick_cases(Backend& backend) {
  ReferenceBackend reference(1, backend.capabilities().rounding);
  reserve(reference);
  reserve(backend);
  for (const Operation& operation : operations()) {
    if (!operation.applies_to(backend)) continue;
    std::vector<size_t> indices = operation.quick_cases;
    if (backend.own_memory())
      std::ranges::copy(operation.quick_gpu_cases, std::back_inserter(indices));
    for (const size_t index : indices) {
      const Case& problem = operation.cases.at(index);
      if (!(distance(problem(reference), problem(backend)) <= operation.tolerance_for(backend)))
        return operation.name;
    }
  }
  return {};
}

}  // namespace abyssal::check
