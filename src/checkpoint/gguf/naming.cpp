#include "checkpoint/gguf/naming.h"

#include <algorithm>
#include <set>

#include "checkpoint/gguf/archive.h"
#include "checkpoint/storage.h"
#include "core/error.h"

namespace abyssal::gguf {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxDigits = 5;
constexpr int kMaxDepth = 3;  // As in the hub's cache: snapshots, a commit, a type.

// The "2 of 9" in a name.
struct Numbering {
  size_t at;
  size_t digits;
  int count;
};

// For a name that ends in BEFORE, a number, BETWEEN, a number and AFTER.
std::optional<Numbering> numbering(std::string_view name, std::string_view before,
                                   std::string_view between, std::string_view after) {
  const auto take_text = [&](std::string_view text) {
    if (!name.ends_with(text)) return false;
    name.remove_suffix(text.size());
    return true;
  };
  const auto take_number = [&] {
    const std::string_view digits = name.substr(name.find_last_not_of("0123456789") + 1);
    name.remove_suffix(digits.size());
    return digits.size() <= kMaxDigits ? digits : "";
  };
  if (!take_text(after)) return std::nullopt;
  const std::string_view count = take_number();
  if (count.empty() || !take_text(between)) return std::nullopt;
  const std::string_view number = take_number();
  if (number.empty() || !name.ends_with(before)) return std::nullopt;
  const bool padded = number.size() == count.size();
  return Numbering{name.size(), padded ? number.size() : 1, std::stoi(std::string(count))};
}

std::optional<Numbering> as_shard(const fs::path& path) {
  const auto found = numbering(path.native(), "-", "-of-", ".gguf");
  return found && found->digits == kMaxDigits ? found : std::nullopt;
}

std::optional<Numbering> as_part(const fs::path& path) {
  return numbering(path.native(), ".gguf.part", "of", "");
}

std::optional<Numbering> as_either(const fs::path& path) {
  const auto shard = as_shard(path);
  return shard ? shard : as_part(path);
}

bool is_hidden(const fs::path& name) { return name.native().starts_with('.'); }

// Beside a model may lie a vision tower, the statistics that it was quantised by, and drafters.
bool is_companion(const fs::path& path) {
  std::string name = path.filename().string();
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  for (const char* word : {"mmproj", "imatrix"}) {
    if (name.find(word) != name.npos) return true;
  }
  constexpr std::string_view kDrafters[] = {"mtp-", "dflash-", "dspark-", "eagle3-"};
  return std::ranges::any_of(kDrafters, [&](auto prefix) { return name.starts_with(prefix); });
}

bool is_gguf(const fs::path& path) {
  if (path.extension() == ".gguf" || is_part_name(path)) return true;
  std::error_code ignored;
  if (!is_regular_file(path, ignored)) return false;
  const File file(path);
  return file.size() >= std::ssize(kMagic) && file.read_text(0, kMagic.size()) == kMagic;
}

// What these subfolders of `root` hold, relative to it. One that can't be read holds nothing.
std::vector<fs::path> contents(const fs::path& root, const std::vector<fs::path>& folders) {
  std::vector<fs::path> entries;
  for (const fs::path& folder : folders) {
    std::error_code error;
    for (fs::directory_iterator entry(root / folder, error), end; !error && entry != end;
         entry.increment(error)) {
      const fs::path name = entry->path().filename();
      if (!is_hidden(name)) entries.push_back(folder / name);
    }
  }
  return entries;
}

// A checkpoint's index doesn't count, since some GGUF repositories keep it.
bool has_other_weights(const std::vector<fs::path>& names) {
  const auto has = [&](std::string_view start, std::string_view end) {
    return std::ranges::any_of(names, [&](const fs::path& name) {
      return name.native().starts_with(start) && name.native().ends_with(end);
    });
  };
  return has(kConvertedFile, "") || (has("model.safetensors", "") && has("", ".safetensors"));
}

// "part10of12" may follow "part01of12" or "part1of12".
template <typename Exists>
fs::path first_file(const fs::path& any, const Exists& exists) {
  fs::path first = sibling(any, 1);
  const auto part = as_part(first);
  if (!part || exists(first)) return first;
  const fs::path unpadded = first.string().erase(part->at, part->digits - 1);
  return exists(unpadded) ? unpadded : first;
}

}  // namespace

bool is_shard_name(const fs::path& path) { return as_shard(path).has_value(); }
bool is_part_name(const fs::path& path) { return as_part(path).has_value(); }

fs::path sibling(const fs::path& any, int number) {
  const auto found = as_either(any);
  if (!found) return any;
  std::string name = any.string();
  std::string digits = std::to_string(number);
  if (digits.size() < found->digits) digits.insert(0, found->digits - digits.size(), '0');
  return name.replace(found->at, name.find_first_not_of("0123456789", found->at) - found->at,
                      digits);
}

std::vector<fs::path> siblings(const fs::path& any) {
  const auto found = as_either(any);
  std::vector<fs::path> all(found ? std::max(found->count, 1) : 1);
  for (int number = 1; fs::path & path : all) path = sibling(any, number++);
  return all;
}

std::vector<fs::path> models_among(const std::vector<fs::path>& files) {
  const std::set<fs::path> all(files.begin(), files.end());
  std::set<fs::path> models;
  for (const fs::path& file : files) {
    if ((file.extension() == ".gguf" || is_part_name(file)) && file.is_relative() &&
        std::none_of(file.begin(), file.end(), is_hidden) && !is_companion(file)) {
      models.insert(first_file(file, [&](const fs::path& name) { return all.contains(name); }));
    }
  }
  // Parts are left over once they have been joined.
  std::erase_if(models, [&](const fs::path& model) {
    return is_part_name(model) && models.contains(fs::path(model).replace_extension());
  });
  return {models.begin(), models.end()};
}

std::optional<fs::path> locate(const fs::path& path) {
  std::error_code ignored;
  if (!is_directory(path, ignored)) {
    if (!is_gguf(path)) return std::nullopt;
    return first_file(path, [&](const fs::path& name) { return exists(name, ignored); });
  }

  std::vector<fs::path> entries = contents(path, {""});
  if (has_other_weights(entries)) return std::nullopt;
  std::vector<fs::path> models = models_among(entries);
  for (int depth = 1; depth <= kMaxDepth && models.empty(); ++depth) {
    entries = contents(path, entries);
    models = models_among(entries);
  }
  if (models.empty()) return std::nullopt;
  require(models.size() == 1, quote(path.string()), " holds ", models.size(),
          " GGUF models: name one, such as ", quote((path / models[0]).string()));
  return path / models[0];
}

}  // namespace abyssal::gguf
