// The two kinds of cache, and what fills them.
#pragma once

#include "backend/cuda/kernels/operand.h"
#include "backend/cuda/runtime.h"
#include "backend/host/record_layout.h"
#include "backend/operations.h"

namespace abyssal::cuda {

constexpr Element element_of(CacheFormat format) {
  if (format == CacheFormat::kF32) return Element::kF32;
  if (format == CacheFormat::kBf16) return Element::kBf16;
  if (format == CacheFormat::kF16) return Element::kF16;
  return format == CacheFormat::kFp8 ? Element::kFp8 : Element::kInt8;
}

// Attention's records, with the bytes that they have on a CPU. Each starts at a multiple of 16.
struct Records {
  // Laid out [page][group][token].
  static Records own(const RecordSpec& spec, int pages, int page_tokens, std::byte* memory);
  // FlashMLA's pages for DeepSeek V4, which only the tensor cores' kernel reads.
  static Records of_flash_mla_v4(Pages pages);

  static constexpr int kCodesPerPower = 64;
  static constexpr int kPowerBytes = 8;

  RecordSpec spec;
  RecordLayout layout;
  Pages pages;
  // Scales are E8M0, and lie after all of a page's values. `layout` is then of a record's copy.
  bool powers_apart = false;

  constexpr Element element() const { return element_of(layout.format); }
  constexpr bool scaled() const { return layout.scale_group > 0; }

  __host__ __device__ float value(const std::byte* record, int column) const {
    if (column >= layout.coded)
      return read(record + layout.tail_offset, Element::kBf16, column - layout.coded);
    const float code = read(record, element(), column);
    if (!scaled()) return code;
    return code * read(record + layout.scales_offset, Element::kF32, column / layout.scale_group);
  }
};

// The indexer's keys. One of 8 bits has a single scale, and zeros fill it up to a multiple of 16.
struct IndexKeys {
  // As in DeepGEMM, a page holds all its keys and then all their scales.
  static IndexKeys own(const RecordSpec& spec, int pages, std::byte* memory);

  Element element;
  int width;
  Pages codes;
  Pages scales;  // Empty unless the keys have 8 bits.
};

void write_records(const Stream& stream, const Rows& rows, Tensor first, Tensor second,
                   const Records& cache);
void rotate_and_cache(const Stream& stream, const Rows& rows, const Projected& heads,
                      const Records& cache);
void write_index_keys(const Stream& stream, const Rows& rows, Tensor keys, const IndexKeys& cache);

// Decodes the columns from `first_column` on, of `count` positions from `first` on, of the sequence
// of the first of `rows`. Each of the `heads` of `out` gets a copy.
void read_records(const Stream& stream, const Records& cache, const Rows& rows, int first,
                  int count, int first_column, int heads, const Operand& out);

}  // namespace abyssal::cuda
