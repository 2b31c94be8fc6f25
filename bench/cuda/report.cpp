#include "report.h"

#include <spawn.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <filesystem>

#include "abyssal/abyssal.h"
#include "backend/cuda/runtime.h"
#include "core/error.h"
#include "core/stopwatch.h"
#include "core/system.h"
#include "temporary.h"

namespace abyssal::bench {
namespace {

std::string verdict_of(int status) {
  if (status == 0) return "passed";
  if (status == kNotRun) return "not run";
  if (status == kOutOfTime) return "**out of time**";
  return status == 1 ? "**FAILED**" : concat("**FAILED** with status ", status);
}

std::string shortened(const std::string& output, size_t most) {
  if (output.size() <= most) return output;
  return output.substr(0, most / 2) + "\n...\n" + output.substr(output.size() - most / 2);
}

}  // namespace

void describe_machine() {
  const cuda::Card card(0);
  utsname system{};
  uname(&system);
  const ModelInfo cpu = describe(Shape{"deepseek-v2-lite", 1});
  std::printf("## abyssal %s on %s\n\n", version().c_str(), card.name.c_str());
  std::printf("- GPU: SM%d, %d processors, %s free, built with CUDA %d.%d\n", card.capability,
              card.processors, format_bytes(card.free_bytes()).c_str(), CUDART_VERSION / 1000,
              CUDART_VERSION / 10 % 100);
  const Ending driver =
      run_for(10, {"nvidia-smi", "--id=0", "--format=csv,noheader",
                   "--query-gpu=driver_version,pcie.link.gen.max,pcie.link.width.max"});
  if (driver.status == 0)
    std::printf("- Driver, PCIe generation and lanes: %s", driver.output.c_str());
  std::printf("- Host: %d cores with %s, %s available, %s %s\n", cpu.threads, cpu.kernels.c_str(),
              format_bytes(available_memory()).c_str(), system.sysname, system.release);
}

std::string own_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

Ending run_for(int seconds, std::vector<std::string> command) {
  // In the foreground, Ctrl-C reaches it too.
  command.insert(command.begin(), {"timeout", "--foreground", "--kill-after=5", concat(seconds)});
  std::vector<char*> words(command.size() + 1);
  std::ranges::transform(command, words.begin(), [](std::string& word) { return word.data(); });
  // Not a pipe, which a child of the child could keep open.
  const std::unique_ptr<FILE, int (*)(FILE*)> output(std::tmpfile(), std::fclose);
  require(output != nullptr, "cannot make a temporary file");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int each : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_adddup2(&actions, fileno(output.get()), each);
  pid_t child = 0;
  int status = 0;
  const bool ran = posix_spawnp(&child, words[0], &actions, nullptr, words.data(), environ) == 0 &&
                   waitpid(child, &status, 0) == child;
  posix_spawn_file_actions_destroy(&actions);
  require(ran, "cannot run timeout");

  Ending ending{WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), ""};
  std::array<char, 4096> piece{};
  for (ssize_t got = 0; (got = pread(fileno(output.get()), piece.data(), piece.size(),
                                     std::ssize(ending.output))) > 0;)
    ending.output.append(piece.data(), got);
  return ending;
}

bool report(std::span<const Step> steps, const std::vector<std::string>& arguments) {
  // Even to look at the GPU would keep some of its memory, or in exclusive mode all of it.
  const Ending machine = run_for(20, {own_path(), "machine"});
  require(machine.status == 0, machine.output.substr(0, machine.output.find('\n')));
  std::fputs(machine.output.c_str(), stdout);
  const TemporaryFolder folder;  // For what a step leaves if it is stopped.
  std::printf("\n| Step | Result | Seconds |\n|---|---|---|\n");
  std::string details;
  bool passed = true;
  double left = 0;
  for (const auto [name, share, characters] : steps) {
    std::vector<std::string> command = {"env", "TMPDIR=" + folder.path().string(), own_path(),
                                        name};
    command.insert(command.end(), arguments.begin(), arguments.end());
    left += share;
    Ending ending;
    const double seconds =
        seconds_taken([&] { ending = run_for(static_cast<int>(left), command); });
    if (ending.status != 0 && seconds >= static_cast<int>(left)) ending.status = kOutOfTime;
    left -= seconds;
    passed &= ending.status == 0 || ending.status == kNotRun;
    std::printf("| %s | %s | %.0f |\n", name, verdict_of(ending.status).c_str(), seconds);
    details += concat("\n<details><summary>", name, "</summary>\n\n````text\n",
                      shortened(ending.output, characters),
                      ending.output.ends_with('\n') ? "" : "\n", "````\n\n</details>\n");
  }
  std::fputs(details.c_str(), stdout);
  return passed;
}

}  // namespace abyssal::bench
