#include "backend/batch.h"
#include "backend/cuda/kernels/caches.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {
namespace {

constexpr int kAlignment = 16;

// A warp rounds value_at(first) to value_at(end - 1) to codes, and returns their scale.
template <typename ValueAt>
__device__ float encode(const ValueAt& value_at, int first, int end, Element element, void* codes) {
  uint32_t largest = 0;  // As bits, so that a NaN wins.
  for (int i = first + lane(); i < end; i += kLanes)
    largest = max(largest, bits_of(value_at(i)) & 0x7FFFFFFFU);
  const float scale = float_of(ptx::warp_max(largest)) / (element == Element::kFp8 ? 448 : 127);
  const float inverse = inverse_scale(scale);
  for (int i = first + lane(); i < end; i += kLanes)
    write(codes, element, i, value_at(i) * inverse);
  return scale;
}

__device__ Slot own_slot(const Rows& rows, int row, const Pages& pages) {
  return pages.find(rows.tables, rows.data[row].table, rows.data[row].written);
}

// This and the next are for a whole block.
__device__ void write_record(const Rows& rows, const Tensor& first, const Tensor& second,
                             const Records& cache, int row, int group) {
  const Slot slot = own_slot(rows, row, cache.pages);
  if (!cache.pages.holds(slot)) return;
  std::byte* record = cache.pages.data + cache.pages.offset(slot, group);
  const RecordLayout& layout = cache.layout;
  const auto value_at = [&](int i) {
    return i < first.width ? first.at(row, group)[i] : second.at(row, group)[i - first.width];
  };
  if (!cache.scaled()) {
    for (int i = thread(); i < layout.coded; i += threads())
      write(record, cache.element(), i, value_at(i));
    return;
  }
  for (int run = warp(); run * layout.scale_group < layout.coded; run += warps()) {
    const int begin = run * layout.scale_group;
    const int end = min(begin + layout.scale_group, layout.coded);
    const float scale = encode(value_at, begin, end, cache.element(), record);
    if (lane() == 0) write(record + layout.scales_offset, Element::kF32, run, scale);
  }
  for (int i = thread(); i < layout.tail; i += threads())
    write(record + layout.tail_offset, Element::kBf16, i, value_at(layout.coded + i));
}

__device__ void norm_and_rotate(const Projected& all, const ProjectedHeads& heads, int row,
                                int head) {
  float* values = heads.x.at(row, head);
  if (const int width = heads.norm.width; width > 0) {
    float squares = 0;
    for (int i = thread(); i < width; i += threads()) squares += values[i] * values[i];
    const float rms = sqrtf(block_reduce(squares, Sum()) / static_cast<float>(width) + all.epsilon);
    for (int i = thread(); i < width; i += threads())
      values[i] = values[i] / rms * heads.norm.data[i];
    __syncthreads();
  }
  const int pairs = all.angles.width / 2;
  for (int i = thread(); i < pairs; i += threads())
    rotate_pair(values + heads.first_rotated, i, pairs, all.angles.at(row), all.layout);
}

int threads_to_write(const Records& cache) { return threads_for(cache.spec.width(), 128); }

}  // namespace

Records Records::own(const RecordSpec& spec, int pages, int page_tokens, std::byte* memory) {
  RecordLayout layout(spec);
  // Unlike a CPU, a GPU can't read a scale at any address.
  const int gap = round_up(layout.scales_offset, 4) - layout.scales_offset;
  for (int* later : {&layout.scales_offset, &layout.tail_offset, &layout.bytes}) *later += gap;
  const int64_t stride = round_up(layout.bytes, kAlignment);
  const int64_t group_bytes = stride * page_tokens;
  return {
      spec, layout, {memory, pages, page_tokens, group_bytes * spec.groups, stride, group_bytes}};
}

Records Records::of_flash_mla_v4(Pages pages) {
  constexpr int kCodes = 448;
  constexpr int kRotary = 64;
  const RecordSpec spec{RecordSpec::Kind::kShared, CacheFormat::kFp8, 1, kCodes, kRotary};
  RecordLayout layout(spec);
  layout.scale_group = kCodesPerPower;
  layout.tail_offset = kCodes;
  layout.scales_offset = kCodes + 2 * kRotary;
  layout.bytes = layout.scales_offset + kPowerBytes;
  pages.token_stride = layout.scales_offset;
  return {spec, layout, pages, true};
}

IndexKeys IndexKeys::own(const RecordSpec& spec, int pages, std::byte* memory) {
  const bool kept = spec.format == CacheFormat::kF32 || spec.format == CacheFormat::kQ8;
  const Element element = kept ? element_of(spec.format) : Element::kFp8;
  const int width = round_up(spec.first_width, kAlignment);
  const int64_t key_bytes = int64_t{width} * bytes_of(element);
  const bool scaled = bytes_of(element) == 1;
  const int keys = spec.page_records();
  const int64_t page_bytes = keys * (key_bytes + (scaled ? 4 : 0));
  std::byte* scales = scaled && memory != nullptr ? memory + keys * key_bytes : nullptr;
  return {element,
          width,
          {memory, pages, keys, page_bytes, key_bytes},
          {scales, pages, keys, page_bytes, 4}};
}

void write_records(const Stream& stream, const Rows& rows, Tensor first, Tensor second,
                   const Records& cache) {
  for_each_head(
      stream, rows.count, first.heads, threads_to_write(cache), 0,
      [=] __device__(int row, int group) { write_record(rows, first, second, cache, row, group); });
}

// A block for each head of the keys, and then for each of the queries.
void rotate_and_cache(const Stream& stream, const Rows& rows, const Projected& heads,
                      const Records& cache) {
  const Tensor first = heads.first(cache.spec);
  const Tensor second = heads.second(cache.spec);
  const int blocks = first.heads + (heads.queries.x.width > 0 ? heads.queries.x.heads : 0);
  for_each_head(stream, rows.count, blocks, threads_to_write(cache), 0,
                [=] __device__(int row, int head) {
                  if (head >= first.heads)
                    return norm_and_rotate(heads, heads.queries, row, head - first.heads);
                  norm_and_rotate(heads, heads.keys, row, head);
                  __syncthreads();
                  write_record(rows, first, second, cache, row, head);
                });
}

void write_index_keys(const Stream& stream, const Rows& rows, Tensor keys, const IndexKeys& cache) {
  for_each_head(stream, rows.count, 1, kLanes, 0, [=] __device__(int row, int) {
    const Slot slot = own_slot(rows, row, cache.codes);
    if (!cache.codes.holds(slot)) return;
    std::byte* codes = cache.codes.data + cache.codes.offset(slot);
    const auto value_at = [&](int i) { return i < keys.width ? keys.at(row)[i] : 0; };
    if (cache.element == Element::kF32) {
      for (int i = lane(); i < cache.width; i += kLanes)
        write(codes, cache.element, i, value_at(i));
      return;
    }
    const float scale = encode(value_at, 0, cache.width, cache.element, codes);
    if (lane() == 0) as<float>(cache.scales.data + cache.scales.offset(slot)) = scale;
  });
}

void read_records(const Stream& stream, const Records& cache, const Rows& rows, int first,
                  int count, int first_column, int heads, const Operand& out) {
  for_each_element(stream, count, 1, out.width, [=] __device__(int key, int, int column) {
    const Slot slot = cache.pages.find(rows.tables, rows.data[0].table, first + key);
    const float value =
        cache.value(cache.pages.data + cache.pages.offset(slot), first_column + column);
    for (int head = 0; head < heads; ++head) out.set(key, head, column, value);
  });
}

}  // namespace abyssal::cuda
