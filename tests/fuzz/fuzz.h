// Each fuzzer defines the two functions below. libFuzzer drives it, or else the seeded mutator
// does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// Any outcome but a result or an abyssal::Error is a fault.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace abyssal::fuzz {

// Valid inputs to start from.
std::vector<std::string> seeds();

// Tiny models that between them use every storage format and attention type.
std::vector<std::string> tiny_configs();

// Removed when the process ends.
const std::filesystem::path& scratch_folder();

// The inputs that were accepted so far.
int64_t& accepted();

}  // namespace abyssal::fuzz
