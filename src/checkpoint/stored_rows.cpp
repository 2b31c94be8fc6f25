#include "checkpoint/stored_rows.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/gguf/types.h"
#include "checkpoint/stored_tensor.h"

namespace abyssal {
namespace {

class FileRows final : public RowReader {
 public:
  FileRows(const RowType& type, std::vector<RowPieces> pieces)
      : RowReader(type), pieces_(std::move(pieces)) {}

  void expect(int64_t row) const override {
    for (const auto& [file, offset, bytes] : pieces_) file->expect(offset + row * bytes, bytes);
  }

  void read(int64_t first, int count, std::byte* out, int64_t stride) const override {
    std::vector<std::byte> run;
    for (const auto& [file, offset, bytes] : pieces_) {
      run.resize(int64_t{count} * bytes);
      file->read(offset + first * bytes, run);
      for (int64_t row = 0; row < count; ++row)
        std::copy_n(&run[row * bytes], bytes, out + row * stride);
      out += bytes;
    }
  }

  void require_unwritten() const override {
    for (const RowPieces& each : pieces_) each.file->require_unwritten();
  }

 private:
  std::vector<RowPieces> pieces_;
};

void widen_fp8_row(const std::byte* row, int columns, float* out) {
  widen_codes(WeightFormat::kFp8, row, columns, out);
  for (int first = 0; first < columns; first += kBlockColumns) {
    const float scale = from_e8m0(row[columns + first / kBlockColumns]);
    for (int i = first; i < std::min(first + kBlockColumns, columns); ++i) out[i] *= scale;
  }
}

}  // namespace

std::optional<RowType> RowType::named(std::string_view name, int columns) {
  if (name == kFp8) return RowType(nullptr, columns);
  for (const std::span<const gguf::Type> types : {gguf::ggml_types(), gguf::ik_types()}) {
    const auto found = std::ranges::find(types, name, &gguf::Type::name);
    if (found != types.end() && found->number != gguf::kInt32 && found->rows == 1 &&
        columns % found->columns == 0)
      return RowType(&*found, columns);
  }
  return {};
}

std::string_view RowType::name() const { return type_ != nullptr ? type_->name : kFp8; }

int RowType::bytes() const {
  return type_ != nullptr ? static_cast<int>(type_->row_bytes(columns_))
                          : columns_ + ceil_div(columns_, kBlockColumns);
}

bool RowType::widen(const std::byte* rows, int64_t stride, int count, float* out) const {
  const std::span values(out, int64_t{count} * columns_);
  if (type_ != nullptr && type_->repack != nullptr) {
    const MatrixLayout layout{type_->format, 1, kPanelRows, columns_, type_->columns};
    std::vector<std::byte> panel(layout.panel_bytes());
    if (!type_->repack({rows, stride}, 0, columns_ / type_->columns, panel.data())) return false;
    for (int row = 0; row < count; ++row, out += columns_)
      PackedMatrix{layout, panel.data()}.unpack_row(0, row, out);
    return true;
  }
  for (int row = 0; row < count; ++row, rows += stride, out += columns_) {
    type_ != nullptr ? widen_codes(type_->format, rows, columns_, out)
                     : widen_fp8_row(rows, columns_, out);
  }
  return std::isfinite(max_magnitude(values));
}

std::unique_ptr<RowReader> read_rows(const RowType& type, std::vector<RowPieces> pieces) {
  return std::make_unique<FileRows>(type, std::move(pieces));
}

}  // namespace abyssal
