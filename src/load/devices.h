// From the settings to a back end.
#pragma once

#include <memory>
#include <vector>

#include "backend/cpu/kernel_table.h"
#include "backend/host/host_backend.h"
#include "load/settings.h"

namespace abyssal {

// The first time, holds its kernels to the reference, and throws if they fail.
void require_sound_gpu(int ordinal);

// The CPU kernels that the settings allow, best last: all that can run here, or the one that is
// forced. Null stands for the scalar reference.
std::vector<const cpu::KernelTable*> allowed_kernels(const Settings& settings);

// The best of them that is trusted or passes a quick test against the reference, or else null.
const cpu::KernelTable* best_sound(std::span<const cpu::KernelTable* const> tables);

// The forced kernels, or the best that are sound.
const cpu::KernelTable* choose_kernels(const Settings& settings);

std::unique_ptr<HostBackend> make_backend(const cpu::KernelTable* kernels, int threads);
std::unique_ptr<Backend> make_backend(const Settings& settings);
// Without a self-check of a GPU or a plug-in.
std::unique_ptr<Backend> make_unchecked_backend(const Settings& settings);

}  // namespace abyssal
