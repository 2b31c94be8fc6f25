// What one instruction set provides. A kernel computes a slice on one thread and owns no memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/host/pooling.h"
#include "backend/host/record_layout.h"
#include "formats/traits.h"

namespace abyssal::cpu {

// 32 inputs of an integer product.
struct QuantizedBlock {
  int8_t codes[kBlockColumns];
  int32_t start;  // What a lane's sum starts from, so that the offset of unsigned weights cancels.
  float scale;
  int32_t half_start;  // As `start`, for the first 16 inputs alone.
  float sum;           // Of the rounded inputs, which a block's minimum multiplies.
};

constexpr int kPanelGroup = 4;  // A product works on up to this many panels at once.
constexpr int kUnpackBytes = 40 * 1024;

// out[i][16 * p + r] = row r of panel p, dotted with inputs[i].
struct Product {
  const std::byte* panels;
  int64_t panel_bytes;
  int panel_count;
  int columns;
  int scale_group;
  const void* const* inputs;  // QuantizedBlocks for integer formats, floats for the others.
  int input_count;
  float* out;  // Room as if `panel_count` were rounded up to kPanelGroup.
  int64_t out_stride;
  std::byte* scratch;  // kUnpackBytes, aligned to 64.
  bool two_streams;    // Whether memory is faster with two streams of weights than with four.
};

using ProductKernel = void (*)(const Product& product);

struct ProductTable {
  ProductKernel by_format[kFormatCount] = {};  // Null: it has none.
};

struct ProductOf {
  WeightFormat format;
  ProductKernel kernel;
};

template <int kCount>
constexpr ProductTable products_of(const ProductOf (&kernels)[kCount]) {
  ProductTable table;
  for (const auto& [format, kernel] : kernels) table.by_format[static_cast<int>(format)] = kernel;
  return table;
}

// A running softmax for some queries, one in each vector lane. Lanes never mix, so the result for a
// query doesn't depend on which others share its block.
struct QueryBlock {
  int lanes;         // One or two vectors.
  int count;         // The lanes past this repeat the last query.
  float* queries;    // [key width][lanes], already scaled.
  int32_t* visible;  // [lanes]: a query sees the positions below this.
  float* largest;    // [lanes]: the largest score so far.
  float* total;      // [lanes]: the sum of exp(score - largest).
  // The sum of exp(score - largest) * value: [value width][lanes], or in integers the transpose.
  float* sums;
};

constexpr int kTileKeys = 64;
constexpr int kMaxVectorLanes = 16;

struct TileExtent {
  int key_width = 0;
  int value_width = 0;
  int first_position = 0;
  int count = 0;  // At most kTileKeys.
};

struct KeyTile : TileExtent {
  const float* keys = nullptr;    // [count][stride]
  const float* values = nullptr;  // [count][stride]
  int64_t stride = 0;
};

constexpr int kSliceColumns = 64;
constexpr int kMostIntegerColumns = 1024;

// Some columns of a tile's keys or values, in 16-bit integers.
struct TileSlice {
  int16_t codes[kTileKeys][kSliceColumns];
  float scales[kTileKeys];
};

struct KeyScale {
  float unit;
  float inverse;
};

// Records on their way into slices. Columns [0, first_part) have one scale, and the rest another.
struct RecordQueue {
  const RecordLayout* layout = nullptr;
  int first_part = 0;
  const std::byte* const* records = nullptr;  // With kRecordsAhead more to fetch.
  int count = 0;
  TileSlice* slices = nullptr;  // If null, they are only fetched.
  int done = 0;
  KeyScale scales[2] = {};  // Of the two parts of record `done`, unless that is the first.
};

constexpr int kRecordsAhead = 8;

// Both widths are whole slices. A value has the same scale in all of its slices.
struct IntegerTile : TileExtent {
  const TileSlice* keys = nullptr;
  const TileSlice* values = nullptr;
  // The next tile. Up to `quota` of its records are rounded between the loops of this one, whose
  // arithmetic then hides their trips to memory.
  RecordQueue* next = nullptr;
  int quota = 0;
};

// out[row][j] = x[row] . weights[j], and after those comes x[row] . x[row]. A weight's row is as
// long as the input's, and there are too few of them to fill the panels of a Product.
struct RowDots {
  const float* x;
  int64_t x_stride;
  int rows;
  const float* weights;
  int64_t weight_stride;
  int outputs;
  int width;
  float* out;
  int64_t out_stride;
};

// outputs[j] = the sum over i of weights[i * output_count + j] * inputs[i]. They may be inputs too.
struct RowSums {
  const float* const* inputs;
  int input_count;  // At most kMaxStreams + 1.
  float* const* outputs;
  int output_count;
  const float* weights;
  int width;
};

// out[key] = the sum over heads of weights[head] * max(0, that head's query . key), for a tile of
// q8 keys. It has the bits of a product and FloatKernels::add_rectified.
struct IndexScores {
  const std::byte* panels;
  int64_t panel_bytes;
  int columns;
  const QuantizedBlock* queries;
  int64_t head_stride;  // In blocks.
  const float* weights;
  int heads;
  float* out;
};

// The kernels that depend on the integer dot product instruction.
struct IntegerKernels {
  // Writes ceil(count / 32) blocks, the last padded with zeros.
  void (*quantize)(const float* x, int count, QuantizedBlock* out);
  ProductTable products;
  void (*score_index_keys)(const IndexScores& scores);  // Null where a product is as quick.
  // These five are null where attention gains nothing from integers.
  void (*round_key)(const float* x, int width, int key, TileSlice* out);
  void (*round_records)(RecordQueue& queue);  // All that are left.
  void (*round_queries)(const QueryBlock& block, int width);
  void (*attend)(const QueryBlock& block, const IntegerTile& tile);
  // out[key][lane] = that key, dotted with that lane's query, for a block of two vectors.
  void (*score)(const QueryBlock& block, const IntegerTile& tile, float* out, int64_t out_stride);
  int64_t (*peak_loop)(int64_t iterations);  // Returns the multiply-adds done, all in registers.
  int64_t (*byte_peak_loop)(int64_t iterations);
  int64_t (*pair_peak_loop)(int64_t iterations);  // Null where `attend` is.
};

struct FloatKernels {
  int lanes;
  ProductTable products;
  // These multiply nothing. For every two vectors of rows, they write `out` as a QueryBlock's
  // queries.
  ProductTable widen_weights;
  // May read and write up to one vector too many.
  void (*widen_record)(const RecordLayout& layout, const std::byte* record, float* out);
  void (*attend)(const QueryBlock& block, const KeyTile& tile);
  // Between rows and the [width][lanes] of a QueryBlock, times one factor or one for each lane.
  void (*rows_to_lanes)(const float* const* rows, int lanes, int width, float factor, float* out);
  void (*lanes_to_rows)(const float* values, int lanes, int width, const float* factors,
                        float* const* rows, int count);
  // sums[i][lane] += terms[i][lane] * weights[lane], or if `first` just =.
  void (*add_weighted)(const float* terms, const float* weights, int lanes, int width, bool first,
                       float* sums);
  // The same with one weight.
  void (*add_scaled)(const float* terms, float weight, int count, bool first, float* sums);
  // out[key] += the sum over heads of weights[head] * max(0, products[head][key]), for kTileKeys
  // keys.
  void (*add_rectified)(const float* products, const float* weights, int heads, float* out);
  void (*rms_norm)(const float* x, const float* weight, int count, float epsilon, float* out);
  void (*silu_multiply)(float* gate, const float* up, int count, float limit);
  void (*pool_inputs)(const PooledInput* inputs, int count, int width, float* out);
  void (*dot_rows)(const RowDots& dots);
  void (*sum_rows)(const RowSums& sums);
  int64_t (*peak_loop)(int64_t iterations);
  // Returns the bytes read. Successive values of `way` go through the ways of reading.
  int64_t (*read_loop)(const std::byte* memory, int64_t bytes, int way);
};

// Products on a further unit of the processor. Those that aren't null replace the table's own.
struct SpecialProducts {
  int least_inputs = 1;
  bool rounds_to_bf16 = false;  // The inputs of FP8 and BF16 weights. So it must be asked for.
  ProductTable products;
  int64_t (*peak_loop)(int64_t iterations) = nullptr;  // If they can beat the table's own.
};

// An untimed table may be slower than the one before it, and so must be asked for.
enum class Trust : uint8_t { kUntimed, kEmulatedOnly, kRunOnHardware };

struct KernelTable {
  const char* name;
  const IntegerKernels* integers;
  const FloatKernels* floats;
  Trust trust = Trust::kEmulatedOnly;  // Then it must pass a test at start-up.
  const SpecialProducts* special = nullptr;
  const ProductTable* lookups = nullptr;  // Faster products, for formats with a table or a grid.

  bool rounds_to_bf16() const { return special != nullptr && special->rounds_to_bf16; }
};

}  // namespace abyssal::cpu
