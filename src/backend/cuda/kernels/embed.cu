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

struct Embedding {
  Weights table;
  IndexTensor tokens;
  Tensor out;
};

template <FormatSet kIntegers>
__device__ float weight_at(const Weights& table, int row, int column) {
  const std::byte* panel = table.data + row / kPanelRows * table.panel_bytes;
  const WeightFormat format = table.layout.format;
  if ((set_of(format) & kIntegers) != 0)
    return with_format<kIntegers, IntegerWeight>(format, table, panel, row % kPanelRows, column);
  const auto [code, scale] = decode_weight(table.layout, panel, row % kPanelRows, column);
  return code * scale;
}

// As a template, it keeps nvcc from also compiling its callees for the host.
template <FormatSet kIntegers>
__global__ void embed_rows(const __grid_constant__ Embedding embedding) {
  const auto row = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(blockIdx.y) * threads() + thread();
  if (column >= embedding.out.width) return;
  const int token = *embedding.tokens.at(row);
  embedding.out.at(row)[column] =
      token < 0 ? 0 : weight_at<kIntegers>(embedding.table, token, column);
}

}  // namespace

void embed(const Stream& stream, const Weights& table, IndexTensor tokens, Tensor out) {
  const int size = threads_for(out.width);
  stream.launch(embed_rows<kIntegerFormats>, {dim3(out.rows, ceil_div(out.width, size)), size},
                Embedding{table, tokens, out});
}

}  // namespace abyssal::cuda
