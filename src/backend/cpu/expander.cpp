#include "backend/cpu/expander.h"

#include <algorithm>

namespace abyssal::cpu {
namespace {

static_assert(kTileKeys <= kTileInputs);

// What a product may write for `rows` outputs.
int product_width(int rows) { return round_up(rows, kPanelGroup * kPanelRows); }

template <typename Block>
int64_t block_floats(int width) {
  return int64_t{sizeof(Block) / sizeof(float)} * ceil_div(width, kBlockColumns);
}

}  // namespace

int64_t Expander::floats(int record_width, int expanded_width) {
  static_assert(sizeof(ValueBlock) <= sizeof(KeyBlock));
  const int padded = expanded_width + 2 * kPanelGroup * kPanelRows;
  return kTileKeys * (row_stride(record_width) + row_stride(padded) +
                      block_floats<QuantizedBlock>(record_width) + 1) +
         block_floats<KeyBlock>(expanded_width);
}

Expander::Expander(const Workers& workers, int worker, const HostCache& cache,
                   const PackedMatrix& key_up, const PackedMatrix& value_up, float* scratch)
    : workers_(workers),
      worker_(worker),
      cache_(cache),
      key_up_(key_up),
      value_up_(value_up),
      value_offset_(product_width(key_up.layout.rows + cache.spec().second_width)),
      record_stride_(row_stride(cache.spec().width())),
      stride_(row_stride(value_offset_ + product_width(value_up.layout.rows))),
      records_(carve(scratch, kTileKeys * record_stride_)),
      expanded_(carve(scratch, kTileKeys * stride_)),
      blocks_(reinterpret_cast<QuantizedBlock*>(
          carve(scratch, kTileKeys * block_floats<QuantizedBlock>(cache.spec().first_width)))),
      packed_(scratch) {}

KeyTile Expander::expand(const Segment& segment, int head, int first, int count) const {
  const RecordSpec& spec = cache_.spec();
  const bool quantize = is_integer(key_up_.layout.format) || is_integer(value_up_.layout.format);
  for (int i = 0; i < count; ++i) {
    workers_.floats().widen_record(cache_.layout(), cache_.record(segment, 0, first + i),
                                   record(i));
    if (quantize) workers_.integers().quantize(record(i), spec.first_width, blocks(i));
  }
  multiply(key_up_, head, count, expanded_);
  multiply(value_up_, head, count, expanded_ + value_offset_);
  const int key_rows = key_up_.layout.rows;
  for (int i = 0; i < count; ++i)
    std::copy_n(record(i) + spec.first_width, spec.second_width,
                expanded_ + i * stride_ + key_rows);
  return {{key_rows + spec.second_width, value_up_.layout.rows, first, count},
          expanded_,
          expanded_ + value_offset_,
          stride_};
}

IntegerTile Expander::pack(const KeyTile& tile) const {
  float* scratch = packed_;
  const IntegerTile packed{
      tile, reinterpret_cast<KeyBlock*>(carve(scratch, block_floats<KeyBlock>(tile.key_width))),
      reinterpret_cast<ValueBlock*>(carve(scratch, block_floats<ValueBlock>(tile.value_width))),
      scratch};
  workers_.integers().pack_tile(tile, packed);
  return packed;
}

QuantizedBlock* Expander::blocks(int64_t i) const {
  return blocks_ + i * ceil_div(cache_.spec().first_width, kBlockColumns);
}

void Expander::multiply(const PackedMatrix& weights, int head, int count, float* out) const {
  const auto input = [&](int i) {
    return is_integer(weights.layout.format) ? static_cast<const void*>(blocks(i)) : record(i);
  };
  workers_.multiply(worker_, weights, head, {0, count, 0, weights.layout.panels_per_head()}, input,
                    out, stride_);
}

}  // namespace abyssal::cpu
