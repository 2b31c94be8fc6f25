#pragma once

#include <utility>

#include "backend/cpu/instruction_sets.h"
#include "backend/cpu/kernel_table.h"
#include "core/memory.h"
#include "core/thread_pool.h"
#include "formats/packed_matrix.h"

namespace abyssal::cpu {

// The part of a product that one kernel call computes.
struct Tile {
  int first_input = 0;
  int inputs = 0;
  int first_panel = 0;
  int panels = 0;

  int first_output() const { return first_panel * kPanelRows; }
  int outputs(const MatrixLayout& layout) const {
    return std::min(panels * kPanelRows, layout.rows - first_output());
  }
  // For its results. The extra line keeps rows from sharing cache sets.
  int64_t stride() const { return (round_up(panels, kPanelGroup) + 1L) * kPanelRows; }
};

constexpr int kTileInputs = 128;
constexpr int kTileOutputs = 128 * 128;  // Inputs times weight rows.
constexpr int kTileFloats = kTileOutputs + kTileInputs * kPanelRows;

// Takes pieces from the front of a worker's scratch, each aligned to 64 bytes.
inline float* carve(float*& scratch, int64_t floats) {
  return std::exchange(scratch, scratch + round_up(floats, 16));
}

// Room for a kernel's overrun, and an odd number of cache lines so that rows spread over the sets.
inline int64_t row_stride(int width) { return ((ceil_div(width, 16) + 1) | 1) * int64_t{16}; }

inline int64_t slice_floats(int width) {
  return int64_t{sizeof(TileSlice) / sizeof(float)} * ceil_div(width, kSliceColumns);
}

// The threads, their kernels, and scratch that each thread has to itself during one operation.
class Workers {
 public:
  Workers(const KernelTable& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  const FloatKernels& floats() const { return *kernels_.floats; }
  const IntegerKernels& integers() const { return *kernels_.integers; }
  // Whether a further unit of the processor multiplies it, which other kernels shouldn't stand in
  // for.
  bool has_special(WeightFormat format) const {
    return kernels_.special != nullptr &&
           kernels_.special->products.by_format[static_cast<int>(format)] != nullptr;
  }
  ThreadPool& pool() const { return pool_; }
  int count() const { return pool_.size(); }

  int64_t scratch_bytes(int64_t floats_each) const { return count() * stride_for(floats_each); }

  void reserve(int64_t floats_each) {
    stride_ = stride_for(floats_each);
    memory_ = Mapping(count() * stride_, Mapping::Pages::kSmall, Mapping::Readers::kOneEach);
  }

  float* scratch(int worker) const {
    return reinterpret_cast<float*>(memory_.data() + worker * stride_ + kUnpackBytes);
  }

  // Multiplies the tile's panels of one head by input(i), for each i in the tile, into `out`.
  template <typename Input>
  void multiply(int worker, const PackedMatrix& matrix, int head, const Tile& tile,
                const Input& input, float* out, int64_t out_stride) const {
    const void* inputs[kTileInputs];
    for (int i = 0; i < tile.inputs; ++i) inputs[i] = input(tile.first_input + i);
    const MatrixLayout& layout = matrix.layout;
    kernel_for(layout.format,
               tile.inputs)({matrix.panel(head, tile.first_panel), layout.panel_bytes(),
                             tile.panels, layout.columns, layout.scale_group, inputs, tile.inputs,
                             out, out_stride, memory_.data() + worker * stride_, two_streams_});
  }

 private:
  static int64_t stride_for(int64_t floats) { return round_up(kUnpackBytes + floats * 4, 4096); }

  ProductKernel kernel_for(WeightFormat format, int inputs) const {
    const auto of = [&](const ProductTable& products) {
      return products.by_format[static_cast<int>(format)];
    };
    if (has_special(format) && inputs >= kernels_.special->least_inputs)
      return of(kernels_.special->products);
    if (kernels_.lookups != nullptr && of(*kernels_.lookups) != nullptr)
      return of(*kernels_.lookups);
    return of(is_integer(format) ? integers().products : floats().products);
  }

  KernelTable kernels_;
  ThreadPool& pool_;
  bool two_streams_ = prefers_two_streams();
  int64_t stride_ = 0;
  Mapping memory_;
};

}  // namespace abyssal::cpu
