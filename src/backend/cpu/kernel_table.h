// What one instruction set provides. A kernel computes a slice on one thread and owns no memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/host/record_layout.h"
#include "core/formats.h"

namespace abyssal::cpu {

// 32 inputs of an integer product.
struct QuantizedBlock {
  int8_t codes[kBlockColumns];
  int32_t start;  // What a lane's sum starts from, so that the offset of unsigned weights cancels.
  float scale;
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
  float* out;  // Written as if `panel_count` were rounded up to kPanelGroup.
  int64_t out_stride;
  std::byte* scratch;  // kUnpackBytes, aligned to 64.
};

// A running softmax for some queries, one in each vector lane. Lanes never mix, so the result for a
// query doesn't depend on which others share its block.
struct QueryBlock {
  int lanes;         // One or two vectors.
  float* queries;    // [key width][lanes], already scaled.
  int32_t* visible;  // [lanes]: a query sees the positions below this.
  float* largest;    // [lanes]: the largest score so far.
  float* total;      // [lanes]: the sum of exp(score - largest).
  float* sums;       // [value width][lanes]: the sum of exp(score - largest) * value.
};

constexpr int kTileKeys = 64;
constexpr int kMaxVectorLanes = 16;

struct KeyTile {
  const float* keys;    // [count][stride]
  const float* values;  // [count][stride]
  int64_t stride;
  int key_width;
  int value_width;
  int first_position;
  int count;  // At most kTileKeys.
};

// The kernels that depend on the integer dot product instruction.
struct IntegerKernels {
  // Writes ceil(count / 32) blocks, the last padded with zeros.
  void (*quantize)(const float* x, int count, QuantizedBlock* out);
  void (*multiply_q4)(const Product& product);
  void (*multiply_q8)(const Product& product);
  int64_t (*peak_loop)(int64_t iterations);  // Returns the multiply-adds done, all in registers.
  int64_t (*byte_peak_loop)(int64_t iterations);
};

struct FloatKernels {
  int lanes;
  void (*multiply_fp8)(const Product& product);
  void (*multiply_bf16)(const Product& product);
  void (*multiply_f16)(const Product& product);
  void (*multiply_f32)(const Product& product);
  // May read and write up to one vector too many.
  void (*widen_record)(const RecordLayout& layout, const std::byte* record, float* out);
  void (*attend)(const QueryBlock& block, const KeyTile& tile);
  // out[key] += the sum over heads of weights[head] * max(0, products[head][key]), for kTileKeys
  // keys.
  void (*add_rectified)(const float* products, const float* weights, int heads, float* out);
  void (*rms_norm)(const float* x, const float* weight, int count, float epsilon, float* out);
  void (*silu_multiply)(float* gate, const float* up, int count);
  int64_t (*peak_loop)(int64_t iterations);
  void (*read_loop)(const std::byte* memory, int64_t bytes);
};

enum class Trust : uint8_t { kEmulatedOnly, kRunOnHardware };

struct KernelTable {
  const char* name;
  const IntegerKernels* integers;
  const FloatKernels* floats;
  Trust trust = Trust::kEmulatedOnly;  // Then it must pass a test at start-up.
};

}  // namespace abyssal::cpu
