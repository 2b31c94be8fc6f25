// What the names of GGUF files tell: which are models, and which belong together. A large model is
// cut into shards (STEM-00001-of-00009.gguf), each with a header, or into parts
// (STEM.gguf.part1of2), which are only runs of one file's bytes.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace abyssal::gguf {

bool is_shard_name(const std::filesystem::path& path);
bool is_part_name(const std::filesystem::path& path);

// The shard or part of that number, from 1. For any other name, the file itself.
std::filesystem::path sibling(const std::filesystem::path& any, int number);
std::vector<std::filesystem::path> siblings(const std::filesystem::path& any);

// The first file of each model among these relative paths, in order.
std::vector<std::filesystem::path> models_among(const std::vector<std::filesystem::path>& files);

// The first file, if `path` is a GGUF file, any of its shards or parts, or a folder with one such
// model and no other weights. Subfolders count if the folder itself has none.
std::optional<std::filesystem::path> locate(const std::filesystem::path& path);

}  // namespace abyssal::gguf
