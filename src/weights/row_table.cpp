#include "weights/row_table.h"

#include "core/checksum.h"
#include "core/error.h"

namespace abyssal {

RowTable::RowTable(const PlannedWeight& weight, WeightSource& source)
    : name_(quote(weight.spec.parts[0].tensor)),
      rows_(weight.spec.rows),
      is_sealed_(false),
      reader_(source.open_rows(weight.spec.parts[0])) {}

RowTable::RowTable(const PlannedWeight& weight, const File& converted)
    : name_(concat(quote(weight.spec.name), " in ", converted.name())),
      rows_(weight.spec.rows),
      is_sealed_(true) {
  const RowType& type = weight.row_type.value();
  const auto bytes = static_cast<int>(sealed_bytes(type));
  reader_ = read_rows(type, {{&converted, weight.shard.whole_offset, bytes}});
}

// Seeded, so that a sound row in the wrong place fails too.
uint32_t RowTable::seal_of(int row, const std::byte* bytes) const {
  return static_cast<uint32_t>(checksum(std::span(bytes, reader_->type().bytes()), row));
}

void RowTable::copy(Range rows, std::byte* out, ThreadPool& pool) const {
  constexpr int kRowsInRead = 4096;
  pool.run(ceil_div(rows.count, kRowsInRead), [&](int task, int) {
    const int first = rows.first + task * kRowsInRead;
    const int count = std::min(kRowsInRead, rows.end() - first);
    std::byte* next = out + (first - rows.first) * row_bytes();
    reader_->read(first, count, next, row_bytes());
    for (int row = first; !is_sealed_ && row < first + count; ++row, next += row_bytes())
      store(next + reader_->type().bytes(), 0, seal_of(row, next));
  });
  reader_->require_unwritten();
}

// All reads are under way before the first is waited for, which is what makes a disk fast.
void RowTable::look_up(std::span<const int32_t> rows, float* out) const {
  const RowType& type = reader_->type();
  const int64_t stride = row_bytes();
  std::vector<std::byte> stored(round_up(std::ssize(rows), kPanelRows) * stride +
                                ReadBuffer::kSlack);
  if (memory_ != nullptr) {
    for (size_t i = 0; i < rows.size(); ++i)
      std::copy_n(memory_ + rows[i] * stride, stride, &stored[i * stride]);
  } else {
    for (const int32_t row : rows) reader_->expect(row);
    for (size_t i = 0; i < rows.size(); ++i) reader_->read(rows[i], 1, &stored[i * stride], stride);
    reader_->require_unwritten();
  }
  for (size_t i = 0; is_sealed_ && i < rows.size(); ++i) {
    const std::byte* row = &stored[i * stride];
    require(load<uint32_t>(row + type.bytes()) == seal_of(rows[i], row), "row ", rows[i],
            " of tensor ", name_,
            " is damaged, as its checksum shows: copy or convert the model again");
  }
  for (int64_t first = 0; first < std::ssize(rows); first += kPanelRows) {
    const auto count = static_cast<int>(std::min<int64_t>(kPanelRows, std::ssize(rows) - first));
    require(type.widen(&stored[first * stride], stride, count, out + first * type.columns()),
            "tensor ", name_, " holds NaN or infinity");
  }
}

}  // namespace abyssal
