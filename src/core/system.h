// What Linux lets this process use. `root` stands for "/", so that tests can lay out a container.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace abyssal {

// The least of free or reclaimable RAM, the room in each enclosing cgroup, and RLIMIT_AS. Files'
// pages that are mapped count as in use, but for the `shared` bytes that the caller will map too.
int64_t available_memory(const std::filesystem::path& root = "/", int64_t shared = 0);

std::optional<int64_t> address_space_limit();  // RLIMIT_AS.

// What this process has in RAM now.
int64_t resident_memory();

// Physical cores in the affinity mask, or fewer under a cgroup's CPU quota. So many processes share
// each of the two evenly.
int available_cores(const std::filesystem::path& root = "/", int mask_sharers = 1,
                    int quota_sharers = 1);

}  // namespace abyssal
