// Loops that show what a card can do.
#pragma once

#include "backend/cuda/runtime.h"

namespace abyssal::cuda {

// `bytes` is a multiple of 16.
void read_loop(const Stream& stream, std::byte* memory, int64_t bytes);
// With `mma.sync`, in registers. They return their multiply-adds, and may write a word of `memory`.
int64_t bf16_loop(const Stream& stream, std::byte* memory, int rounds);
int64_t int8_loop(const Stream& stream, std::byte* memory, int rounds);

// To ask the runtime which of the built architectures a card gets.
const void* any_kernel();

}  // namespace abyssal::cuda
