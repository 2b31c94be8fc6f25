// Tables that are too large to pack, and of which a token reads a few rows. They keep the form in
// which they were published.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/file.h"

namespace abyssal {

namespace gguf {
struct Type;
}

// How one row is stored.
class RowType {
 public:
  // E4M3 codes, and then an E8M0 scale for each 32. All other names are GGUF's.
  static constexpr std::string_view kFp8 = "F8_E4M3";

  // None if there is no such type, or a row of it can't be that wide or be read by itself.
  static std::optional<RowType> named(std::string_view name, int columns);

  std::string_view name() const;
  int columns() const { return columns_; }
  int bytes() const;
  // Of up to kPanelRows rows, which lie in room for that many and for ReadBuffer::kSlack. Returns
  // false if a value is not finite.
  bool widen(const std::byte* rows, int64_t stride, int count, float* out) const;

 private:
  RowType(const gguf::Type* type, int columns) : type_(type), columns_(columns) {}

  const gguf::Type* type_;  // Null: kFp8.
  int columns_;
};

// One table of a source. Threads may read at once.
class RowReader {
 public:
  explicit RowReader(const RowType& type) : type_(type) {}
  virtual ~RowReader() = default;

  const RowType& type() const { return type_; }

  // Starts to bring the row from the disk, and doesn't wait.
  virtual void expect(int64_t /*row*/) const {}
  virtual void read(int64_t first, int count, std::byte* out, int64_t stride) const = 0;
  // Throws if what was read may be void.
  virtual void require_unwritten() const {}

 private:
  RowType type_;
};

// A run of equal pieces in a file, one for each row.
struct RowPieces {
  const File* file;
  int64_t offset;
  int bytes;
};

// A row is its pieces end to end.
std::unique_ptr<RowReader> read_rows(const RowType& type, std::vector<RowPieces> pieces);

}  // namespace abyssal
