#include "abyssal/check.h"

#include "check/suite.h"
#include "load/devices.h"

namespace abyssal {

std::vector<CheckResult> check_device(const Options& options, const Progress& progress) {
  const Settings settings(options);
  std::vector<std::unique_ptr<Backend>> owned;
  std::vector<Backend*> backends;
  if (!settings.is_on_cpu()) {
    owned.push_back(make_unchecked_backend(settings));
  } else {
    for (const cpu::KernelTable* kernels : allowed_kernels(settings))
      owned.push_back(make_backend(kernels, settings.threads));
  }
  for (const auto& backend : owned) check::reserve(*backends.emplace_back(backend.get()));
  const std::vector<check::Operation> operations = check::operations();
  std::vector<CheckResult> results;
  for (int64_t done = 0; const check::Operation& operation : operations) {
    for (CheckResult& result : check::run(operation, backends, settings.threads))
      results.push_back(std::move(result));
    if (progress) progress(++done, std::ssize(operations));
  }
  return results;
}

}  // namespace abyssal
