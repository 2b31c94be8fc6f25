#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace abyssal {

class File;

// Page-aligned address space. A page takes memory only once it is touched.
class Mapping {
 public:
  enum class Pages { kSmall, kHuge };  // Huge pages suit memory that will be touched throughout.
  // What all threads read is spread over their NUMA nodes. The rest lies near whoever touches it.
  enum class Readers { kAll, kOneEach };

  Mapping() = default;
  explicit Mapping(int64_t bytes, Pages pages = Pages::kSmall,
                   Readers readers = Readers::kAll);  // Zeros.
  Mapping(const File& file, int64_t bytes);           // For MappedFile.

  std::byte* data() const { return memory_.get(); }

  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* memory) const;
  };

  void map(int64_t bytes, int protection, int flags, int descriptor);

  std::unique_ptr<std::byte, Unmap> memory_{nullptr, Unmap{0}};
};

}  // namespace abyssal
