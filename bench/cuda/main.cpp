// Checks and times the CUDA back end. It is one file that needs only NVIDIA's driver.
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>

#include "bench.h"
#include "core/error.h"
#include "load/devices.h"
#include "twin.h"

namespace abyssal::bench {
namespace {

constexpr const char* kUsage = R"(usage: abyssal_gpu_bench [STEP [MODEL]]
  all        the next four, which is the default
  check      every operation against the scalar reference
  sanitize   the self-check, under compute-sanitizer's memcheck and racecheck
  kernels    the card's ceilings, and the published shapes
  model      a model's logits and speed; by default DeepSeek-V2-Lite's shape
  small      the last two with tiny shapes
  quick      the self-check
)";

bool check_operations() {
  bool passed = true;
  for (const CheckResult& result : check_device(on_gpu())) {
    passed &= result.passed();
    std::printf("%-24s %8.1e of %.1e%s\n", result.operation.c_str(), result.error, result.tolerance,
                result.passed() ? "" : " WRONG");
  }
  return passed;
}

bool sanitize(const char* tool) {
  constexpr int kNotFound = 127;
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  const char* command[] = {
      "timeout", "100",  "compute-sanitizer", "--error-exitcode", "1", "--tool", tool, self.c_str(),
      "quick",   nullptr};
  pid_t child = 0;
  int status = 0;
  require(posix_spawnp(&child, command[0], nullptr, nullptr, const_cast<char**>(command),
                       environ) == 0 &&
              waitpid(child, &status, 0) == child,
          "cannot run ", command[0]);
  const bool absent = WEXITSTATUS(status) == kNotFound;
  std::printf("%s: %s\n", tool,
              status == 0 ? "clean"
              : absent    ? "NOT RUN, for want of compute-sanitizer"
                          : "FAILED, or out of time");
  return status == 0;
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
  card.copy_bytes_per_second = copy_rate(card.stream);
  std::printf("copy %.0f GB/s, read %.0f GB/s; mma.sync %.0f TFLOPS in BF16, %.0f TOPS in int8\n",
              card.copy_bytes_per_second / 1e9, card.ceilings.read_bytes_per_second / 1e9,
              card.ceilings.f32_multiply_adds_per_second / 5e11,
              card.ceilings.q8_multiply_adds_per_second / 5e11);
  std::printf("%-52s %10s %7s %7s %7s %7s\n", "", "us", "GB/s", "of copy", "TFLOPS", "of BF16");
  const bool passed = time_operators(card);
  time_products(card);
  time_the_rest_of_a_step(card);
  return passed;
}

bool run(const std::string& step, const ModelSource& model) {
  const cuda::Card device(0);
  const cuda::Stream stream(device);
  std::printf("%s, SM%d, %d processors\n", device.name.c_str(), device.capability,
              device.processors);
  Card card{stream, step == "small"};
  const bool all = step == "all";
  bool passed = true;
  if (step == "quick") require_sound_gpu(0);
  if (all || step == "check") passed &= check_operations();
  if (all || card.small || step == "kernels") passed &= time_kernels(card);
  if (all || card.small || step == "model") passed &= time_model(card, model);
  if (all || step == "sanitize") {
    for (const char* tool : {"memcheck", "racecheck"}) passed &= sanitize(tool);
  }
  return passed;
}

}  // namespace

void Card::report(const std::string& name, double seconds, double bytes, double multiply_adds,
                  const std::string& remark) const {
  std::printf("%-52s %10.1f %7.0f %6.0f%% %7.1f %6.0f%% %s\n", name.c_str(), 1e6 * seconds,
              bytes / seconds / 1e9, 100 * bytes / seconds / copy_bytes_per_second,
              multiply_adds / seconds / 5e11,
              100 * multiply_adds / seconds / ceilings.f32_multiply_adds_per_second,
              remark.c_str());
}

}  // namespace abyssal::bench

int main(int count, char** arguments) {
  using namespace abyssal;
  const std::string step = count > 1 ? arguments[1] : "all";
  const auto steps = {"all", "check", "sanitize", "kernels", "model", "small", "quick"};
  if (count > 3 || std::ranges::count(steps, step) == 0) {
    std::fputs(bench::kUsage, stderr);
    return 2;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  try {
    const ModelSource model = count > 2 ? ModelSource(arguments[2]) : Shape{"deepseek-v2-lite", 8};
    return bench::run(step, model) ? 0 : 1;
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
