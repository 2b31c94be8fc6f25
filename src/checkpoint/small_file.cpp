#include "checkpoint/small_file.h"

#include "core/error.h"

namespace abyssal {

std::string read_small_file(const File& file) {
  require(file.size() <= kMaxSmallFileBytes, file.name(), " is over the limit of ",
          format_bytes(kMaxSmallFileBytes));
  refuse_lfs_pointer(file);
  return file.read_text(0, file.size());
}

void refuse_lfs_pointer(const File& file) {
  constexpr std::string_view kStart = "version https://git-lfs";
  const bool pointer =
      file.size() >= std::ssize(kStart) && file.read_text(0, kStart.size()) == kStart;
  require(!pointer, file.name(), " is a Git LFS pointer, not the file itself: run 'git lfs pull'");
}

}  // namespace abyssal
