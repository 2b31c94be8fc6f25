// Checks and times the CUDA back end. It is one file that needs only NVIDIA's driver.
#include <cstdio>

#include "bench.h"
#include "core/error.h"
#include "load/devices.h"
#include "report.h"
#include "twin.h"

namespace abyssal::bench {
namespace {

constexpr const char* kUsage = R"(usage: abyssal_gpu_bench [STEP [MODEL]]
  all        the next five in at most ten minutes, as a report. This is the default
  check      every operation against the scalar reference
  families   small models of each kind against the CPU, wherever their experts are
  model      a model's logits and speed; by default DeepSeek-V2-Lite's shape
  kernels    the card's ceilings, and the published shapes
  sanitize   the self-check, under compute-sanitizer's memcheck and racecheck
  small      a report on the middle three, with tiny shapes
  quick      the self-check
  machine    the report's heading
)";

constexpr Step kAll[] = {{"check", 100, 12'000},
                         {"families", 50},
                         {"model", 150},
                         {"kernels", 160, 32'000},
                         {"sanitize", 115, 8000}};
constexpr Step kSmall[] = {
    {"small-families", 300}, {"small-model", 150}, {"small-kernels", 150, 32'000}};

bool check_operations() {
  int wrong = 0;
  const std::vector<CheckResult> results = check_device(on_gpu());
  for (const CheckResult& result : results) {
    wrong += result.passed() ? 0 : 1;
    std::printf("%-40s %8.1e of %.1e%s\n", result.operation.c_str(), result.error, result.tolerance,
                result.passed() ? "" : " WRONG");
  }
  std::printf("%d of %zu operations are wrong\n", wrong, results.size());
  return wrong == 0;
}

// Returns the exit status.
int sanitize() {
  int worst = 0;
  for (const auto& [tool, seconds] : {std::pair("memcheck", 50), {"racecheck", 55}}) {
    const auto [status, output] =
        run_for(seconds, {"compute-sanitizer", "--error-exitcode", "1", "--print-limit", "10",
                          "--tool", tool, own_path(), "quick"});
    if (status == kNoSuchProgram) {
      std::printf("compute-sanitizer is not on the PATH\n");
      return kNotRun;
    }
    std::printf("%s:\n%s", tool, output.c_str());
    if (status != 0 && (worst == 0 || worst == kOutOfTime)) worst = status;
  }
  return worst;
}

// Counting what is read and what is written.
double copy_rate(const cuda::Stream& stream) {
  const int64_t bytes = int64_t{stream.device().processors} << 23;
  const cuda::Memory memory = cuda::allocate_on(stream.device(), 2 * bytes);
  double least = INFINITY;
  for (int i = 0; i < 5; ++i) {
    least = std::min(
        least, stream.seconds_for([&] { stream.copy(memory.get(), memory.get() + bytes, bytes); }));
  }
  return 2 * static_cast<double>(bytes) / least;
}

bool time_kernels(Card& card) {
  card.ceilings = measure_ceilings(on_gpu());
  std::printf("copy %.0f GB/s, read %.0f GB/s; mma.sync %.0f TFLOPS in BF16, %.0f TOPS in int8\n",
              copy_rate(card.stream) / 1e9, card.ceilings.read_bytes_per_second / 1e9,
              card.ceilings.f32_multiply_adds_per_second / 5e11,
              card.ceilings.q8_multiply_adds_per_second / 5e11);
  std::printf("%-52s %10s %7s %7s %7s %7s\n", "", "us", "GB/s", "of read", "TFLOPS", "of BF16");
  const bool passed = time_operators(card);
  time_products(card);
  time_the_rest_of_a_step(card);
  return passed;
}

// Returns the exit status.
int run(std::string step, const std::vector<std::string>& model) {
  if (step == "all") return report(kAll, model) ? 0 : 1;
  if (step == "small") return report(kSmall, model) ? 0 : 1;
  if (step == "sanitize") return sanitize();
  if (step == "machine") {
    describe_machine();
    return 0;
  }
  const bool small = step.starts_with("small-");
  if (small) step.erase(0, step.find('-') + 1);
  const cuda::Card device(0);
  const cuda::Stream stream(device);
  Card card{stream, small};
  if (step == "quick") {
    require_sound_gpu(0);
    return 0;
  }
  if (step == "check") return check_operations() ? 0 : 1;
  if (step == "families") return check_families(card) ? 0 : 1;
  if (step == "kernels") return time_kernels(card) ? 0 : 1;
  return time_model(card, model.empty() ? ModelSource(Shape{"deepseek-v2-lite", 8}) : model[0]) ? 0
                                                                                                : 1;
}

bool is_step(const std::string& name) {
  const auto among = [&](const auto& steps) {
    return std::ranges::count(steps, name, &Step::name) > 0;
  };
  return name == "all" || name == "small" || name == "quick" || name == "machine" || among(kAll) ||
         among(kSmall);
}

}  // namespace

void Card::report(const std::string& name, double seconds, double bytes, double multiply_adds,
                  const std::string& remark) const {
  std::printf("%-52s %10.1f %7.0f %6.0f%% %7.1f %6.0f%% %s\n", name.c_str(), 1e6 * seconds,
              bytes / seconds / 1e9, 100 * bytes / seconds / ceilings.read_bytes_per_second,
              multiply_adds / seconds / 5e11,
              100 * multiply_adds / seconds / ceilings.f32_multiply_adds_per_second,
              remark.c_str());
}

}  // namespace abyssal::bench

int main(int count, char** arguments) {
  using namespace abyssal;
  const std::string step = count > 1 ? arguments[1] : "all";
  if (count > 3 || !bench::is_step(step)) {
    std::fputs(bench::kUsage, stderr);
    return 2;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    return bench::run(step, {arguments + std::min(count, 2), arguments + count});
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
