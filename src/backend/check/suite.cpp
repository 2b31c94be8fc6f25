#include "backend/check/suite.h"

#include <cmath>
#include <limits>

#include "backend/check/cases.h"
#include "backend/devices.h"
#include "backend/reference/reference_backend.h"

namespace abyssal {
namespace check {

std::vector<Operation> operations() {
  std::vector<Operation> all;
  add_row_operations(all);
  add_product_operations(all);
  add_attention_operations(all);
  add_indexer_operations(all);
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
                   .stream_width = 128});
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
    if (!backend->can_multiply(operation.weights)) return true;
    if (operation.name == "sample") return !backend->samples();
    return operation.common_to_hosts && dynamic_cast<HostBackend*>(backend) != nullptr;
  });
  std::deque<ReferenceBackend> references;
  for (const Backend* backend : backends) {
    if (std::ranges::count(references, backend->rounding(), &Backend::rounding) == 0)
      reserve(references.emplace_back(threads, backend->rounding()));
  }
  std::vector<CheckResult> results;
  results.reserve(backends.size());
  for (const Backend* backend : backends) {
    results.push_back({backend->name(), operation.name, static_cast<int>(operation.cases.size()), 0,
                       operation.tolerance_for(*backend)});
  }
  for (const Case& problem : operation.cases) {
    for (Backend& reference : references) {
      std::optional<Outcome> expected;
      for (size_t i = 0; i < backends.size(); ++i) {
        if (backends[i]->rounding() != reference.rounding()) continue;
        if (!expected) expected = problem(reference);
        results[i].error = std::max(results[i].error, distance(*expected, problem(*backends[i])));
      }
    }
  }
  return results;
}

std::optional<std::string> fails_quick_cases(Backend& backend) {
  ReferenceBackend reference(1, backend.rounding());
  reserve(reference);
  reserve(backend);
  for (const Operation& operation : operations()) {
    if (!backend.can_multiply(operation.weights)) continue;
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

}  // namespace check

std::vector<CheckResult> check_device(const Options& options, const Progress& progress) {
  const int threads = choose_threads(options);
  std::vector<std::unique_ptr<Backend>> owned;
  std::vector<Backend*> backends;
  if (options.plugin || gpu_of(options)) {
    owned.push_back(make_unchecked_backend(options));
  } else {
    for (const cpu::KernelTable* kernels : allowed_kernels(options))
      owned.push_back(make_backend(kernels, threads));
  }
  for (const auto& backend : owned) check::reserve(*backends.emplace_back(backend.get()));
  const std::vector<check::Operation> operations = check::operations();
  std::vector<CheckResult> results;
  for (int64_t done = 0; const check::Operation& operation : operations) {
    for (CheckResult& result : check::run(operation, backends, threads))
      results.push_back(std::move(result));
    if (progress) progress(++done, std::ssize(operations));
  }
  return results;
}

}  // namespace abyssal
