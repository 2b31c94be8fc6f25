#include "backend/cuda/kernels/panel_row.h"

namespace abyssal::cuda {
namespace {

template <WeightFormat kFormat>
struct IntegerWeight {
  __device__ static float run(const Weights& table, const std::byte* panel, int r, int column) {
    constexpr int kParts = traits(kFormat).parts;
    const int block = column / kBlockColumns;
    const int c = column % kBlockColumns;
    const BlockPlaces& places = table.places;
    const RowDecoder<kFormat> decoder({panel + places.header(block), panel + places.body(block),
                                       places.in_span(block), r / 2, r % 2, table.grid});
    const Octet levels = decoder.levels(c / 8);
    const auto level = static_cast<int8_t>((c % 8 < 4 ? levels.first : levels.second) >> c % 4 * 8);
    const PartScale part = decoder.scale(c * kParts / kBlockColumns);
    return part.scale * static_cast<float>(level) + part.base;
  }
};

__device__ float weight_at(const Weights& table, int row, int column) {
  const std::byte* panel = table.data + row / kPanelRows * table.panel_bytes;
  const WeightFormat format = table.layout.format;
  if ((set_of(format) & kIntegerFormats) != 0)
    return with_format<kIntegerFormats, IntegerWeight>(format, table, panel, row % kPanelRows,
                                                       column);
  const auto [code, scale] = decode_weight(table.layout, panel, row % kPanelRows, column);
  return code * scale;
}

}  // namespace

void embed(const Stream& stream, const Weights& table, IndexTensor tokens, Tensor out) {
  for_each_element(stream, out.rows, 1, out.width, [=] __device__(int row, int, int i) {
    const int token = *tokens.at(row);
    out.at(row)[i] = token < 0 ? 0 : weight_at(table, token, i);
  });
}

}  // namespace abyssal::cuda
