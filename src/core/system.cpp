#include "core/system.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/numbers.h"

namespace abyssal {
namespace {

namespace fs = std::filesystem;

// The number at word `index` of a file. Absent if the file is, or if it says "max".
std::optional<int64_t> read_number(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  for (std::string skipped; index > 0; --index) file >> skipped;
  int64_t value = 0;
  return file >> value ? std::optional(value) : std::nullopt;
}

// The number after `key` in a file of "key value" lines.
std::optional<int64_t> read_field(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  int64_t value = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> value) return value;
  }
  return std::nullopt;
}

// This process's cgroup and its ancestors, in the unified hierarchy and in version 1's
// `controller`.
std::vector<fs::path> enclosing_cgroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (getline(file, id, ':') && getline(file, controllers, ':') && getline(file, path)) {
    const bool unified = controllers.empty();
    if (!unified && concat(',', controllers, ',').find(concat(',', controller, ',')) == path.npos) {
      continue;
    }
    folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller));
    for (const fs::path& part : fs::path(path).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* stat_prefix;
  const char* mapped;
};

// The kernel would reclaim these, but they may be another engine's weights. Its count includes
// shared memory, which was never taken to be free.
int64_t mapped_from_files(int64_t mapped, int64_t shared_memory, int64_t shared) {
  return std::max<int64_t>(mapped - shared_memory - shared, 0);
}

std::optional<int64_t> room_in_cgroup(const fs::path& folder, const MemoryFiles& files,
                                      int64_t shared) {
  const std::optional<int64_t> limit = read_number(folder / files.limit);
  if (!limit) return std::nullopt;
  const auto amount = [&](const char* key) {
    return read_field(folder / "memory.stat", concat(files.stat_prefix, key)).value_or(0);
  };
  const int64_t used = read_number(folder / files.usage).value_or(0) - amount("active_file") -
                       amount("inactive_file") +
                       mapped_from_files(amount(files.mapped), amount("shmem"), shared);
  return *limit - std::max<int64_t>(used, 0);
}

}  // namespace

int64_t available_memory(const fs::path& root, int64_t shared) {
  int64_t room = std::numeric_limits<int64_t>::max();
  if (const auto kib = read_field(root / "proc/meminfo", "MemAvailable:")) {
    const auto amount = [&](const char* key) {
      return read_field(root / "proc/meminfo", key).value_or(0) * 1024;
    };
    room = *kib * 1024 - mapped_from_files(amount("Mapped:"), amount("Shmem:"), shared);
  }

  for (const fs::path& folder : enclosing_cgroups(root, "memory")) {
    for (const MemoryFiles& files :
         {MemoryFiles{"memory.max", "memory.current", "", "file_mapped"},
          MemoryFiles{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_", "mapped_file"}}) {
      room = std::min(room, room_in_cgroup(folder, files, shared).value_or(room));
    }
  }

  if (const std::optional<int64_t> limit = address_space_limit()) {
    const int64_t mapped = read_field(root / "proc/self/status", "VmSize:").value_or(0) * 1024;
    room = std::min(room, *limit - mapped);
  }
  return std::max<int64_t>(room, 0);
}

std::optional<int64_t> address_space_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return {};
  return static_cast<int64_t>(limit.rlim_cur);
}

int64_t resident_memory() { return read_field("/proc/self/status", "VmRSS:").value_or(0) * 1024; }

int available_cores(const fs::path& root, int mask_sharers, int quota_sharers) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::set<int64_t> cores;  // Each named by its first hardware thread.
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    const auto siblings =
        concat("sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list");
    cores.insert(read_number(root / siblings).value_or(cpu));
  }

  auto count = std::ssize(cores) / mask_sharers;
  const auto apply_quota = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period && *quota > 0 && *period > 0) {
      count = std::min(count, ceil_div(*quota, *period) / quota_sharers);
    }
  };
  for (const fs::path& folder : enclosing_cgroups(root, "cpu")) {
    apply_quota(read_number(folder / "cpu.max"), read_number(folder / "cpu.max", 1));
    apply_quota(read_number(folder / "cpu.cfs_quota_us"),
                read_number(folder / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

}  // namespace abyssal
