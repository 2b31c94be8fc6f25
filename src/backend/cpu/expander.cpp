#include "backend/cpu/expander.h"

#include <algorithm>

namespace abyssal::cpu {
namespace {

static_assert(kTileKeys <= kTileInputs);

// What a product may write for `rows` outputs.
int product_width(int rows) { return round_up(rows, kPanelGroup * kPanelRows); }

int64_t block_floats(int width) {
  return int64_t{sizeof(QuantizedBlock) / sizeof(float)} * ceil_div(width, kBlockColumns);
}

}  // namespace

int64_t Expander::floats(int record_width, int expanded_width) {
  const int padded = expanded_width + 2 * kPanelGroup * kPanelRows;
  return kTileKeys * (row_stride(record_width) + row_stride(padded) + block_floats(record_width)) +
         int64_t{expanded_width} * record_width + 2 * slice_floats(record_width) +
         slice_floats(expanded_width);
}

Expander::Expander(const Workers& workers, int worker, const Latents& latents,
                   const PackedMatrix& key_up, const PackedMatrix& value_up, int head,
                   bool integers, float* scratch)
    : workers_(workers),
      worker_(worker),
      spec_(latents.cache.spec()),
      head_(head),
      key_up_(prepare(key_up, integers, scratch)),
      value_up_(prepare(value_up, integers, scratch)),
      value_offset_(product_width(key_up.layout.rows + spec_.second_width)),
      record_stride_(row_stride(spec_.width())),
      stride_(row_stride(value_offset_ + product_width(value_up.layout.rows))),
      records_(carve(scratch, kTileKeys * record_stride_)),
      expanded_(carve(scratch, kTileKeys * stride_)),
      blocks_(reinterpret_cast<QuantizedBlock*>(
          carve(scratch, kTileKeys * block_floats(spec_.first_width)))),
      tiles_(workers, latents.cache, 0, latents.count, latents,
             key_up_.rounded != nullptr || value_up_.rounded != nullptr
                 ? reinterpret_cast<TileSlice*>(carve(scratch, 2 * slice_floats(spec_.width())))
                 : nullptr),
      slices_(reinterpret_cast<TileSlice*>(scratch)) {}

Expander::Projection Expander::prepare(const PackedMatrix& weights, bool integers,
                                       float*& scratch) const {
  const MatrixLayout& layout = weights.layout;
  if (!integers || is_integer(layout.format) || workers_.has_special(layout.format))
    return {weights, nullptr};
  const Projection projection{weights, carve(scratch, int64_t{layout.rows} * layout.columns)};
  workers_.floats().widen_weights.by_format[static_cast<int>(layout.format)](
      {weights.panel(head_, 0), layout.panel_bytes(), layout.panels_per_head(), layout.columns,
       layout.scale_group, nullptr, 0, projection.rounded, 0, nullptr, false});
  for (int row = 0; row < layout.rows; row += 2 * workers_.floats().lanes)
    workers_.integers().round_queries(rows_from(projection, row), layout.columns);
  return projection;
}

QueryBlock Expander::rows_from(const Projection& projection, int64_t row) const {
  QueryBlock block{};
  block.count = block.lanes = 2 * workers_.floats().lanes;
  block.queries = projection.rounded + row * spec_.first_width;
  return block;
}

bool Expander::advance() {
  if (!tiles_.advance()) return false;
  const bool quantizes =
      is_integer(key_up_.weights.layout.format) || is_integer(value_up_.weights.layout.format);
  const bool widens = key_up_.rounded == nullptr || value_up_.rounded == nullptr;
  for (int i = 0; widens && i < tiles_.count(); ++i) {
    tiles_.widen(i, record(i));
    if (quantizes) workers_.integers().quantize(record(i), spec_.first_width, blocks(i));
  }
  multiply(key_up_, expanded_);
  multiply(value_up_, expanded_ + value_offset_);
  for (int i = 0; tiles_.slices() == nullptr && i < tiles_.count(); ++i) {
    std::copy_n(record(i) + spec_.first_width, spec_.second_width,
                expanded_ + i * stride_ + key_up_.weights.layout.rows);
  }
  return true;
}

KeyTile Expander::tile() const {
  return {{key_up_.weights.layout.rows + spec_.second_width, value_up_.weights.layout.rows,
           tiles_.first(), tiles_.count()},
          expanded_,
          expanded_ + value_offset_,
          stride_};
}

IntegerTile Expander::integer_tile() {
  const KeyTile floats = tile();
  const int content = key_up_.weights.layout.rows;
  TileSlice* const rotary = slices_ + content / kSliceColumns;
  TileSlice* const values = slices_ + floats.key_width / kSliceColumns;
  if (tiles_.slices() != nullptr)
    std::copy_n(tiles_.slices() + spec_.first_width / kSliceColumns, values - rotary, rotary);
  const auto round_key = workers_.integers().round_key;
  for (int i = 0; i < floats.count; ++i) {
    const float* key = floats.keys + i * stride_;
    round_key(key, content, i, slices_);
    if (tiles_.slices() == nullptr) round_key(key + content, spec_.second_width, i, rotary);
    round_key(floats.values + i * stride_, floats.value_width, i, values);
  }
  return {floats, slices_, values, tiles_.next()};
}

QuantizedBlock* Expander::blocks(int64_t i) const {
  return blocks_ + i * ceil_div(spec_.first_width, kBlockColumns);
}

void Expander::multiply(const Projection& projection, float* out) const {
  const MatrixLayout& layout = projection.weights.layout;
  if (projection.rounded != nullptr) {
    const IntegerTile latents{{spec_.first_width, 0, 0, tiles_.count()}, tiles_.slices()};
    for (int row = 0; row < layout.rows; row += 2 * workers_.floats().lanes)
      workers_.integers().score(rows_from(projection, row), latents, out + row, stride_);
    return;
  }
  const auto input = [&](int i) {
    return is_integer(layout.format) ? static_cast<const void*>(blocks(i)) : record(i);
  };
  workers_.multiply(worker_, projection.weights, head_,
                    {0, tiles_.count(), 0, layout.panels_per_head()}, input, out, stride_);
}

}  // namespace abyssal::cpu
