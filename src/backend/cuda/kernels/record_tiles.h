// Streams a span's records through shared memory, as tiles of 16-bit rows.
#pragma once

#include "backend/cuda/kernels/plan.h"
#include "backend/cuda/kernels/softmax.h"
#include "backend/cuda/kernels/widen.h"

namespace abyssal::cuda {

// Records of 16 bits are copied straight into one of two tiles. Those of 8 bits go into one of two
// buffers as they are, and are widened from there into a single tile. Holes, and columns past a
// record's end, are zeros.
//
// The look-ups of a position and then of its page run a tile ahead each, so nothing waits for them.
template <int kColumns, bool kHalf>
class RecordTiles {
 public:
  static constexpr int kRowBytes = 2 * kColumns + 16;  // An odd multiple of 16 spreads the banks.
  static constexpr int kTileBytes = kAttendedKeys * kRowBytes;

  static constexpr int buffer_row_bytes(const Records& cache) {
    return cache.scaled() ? round_up(cache.layout.bytes, 16) : kRowBytes;
  }
  static constexpr int shared_bytes(const Records& cache) {
    return 2 * kAttendedKeys * buffer_row_bytes(cache) + (cache.scaled() ? kTileBytes : 0);
  }

  // No thread may still be reading the memory.
  __device__ RecordTiles(const Attention& problem, const Piece& piece, int group, std::byte* memory)
      : problem_(problem),
        memory_(memory),
        group_(group),
        row_(piece.span.first_row),
        key_(piece.first_tile * kAttendedKeys + lane()),
        end_(min(piece.end_tile * kAttendedKeys, piece.span.end_key)) {
    look_ahead();
    look_ahead();
    fetch();
  }

  struct Tile {
    const std::byte* rows;
    uint32_t present;  // A bit for each key that is no hole.
  };

  // For the whole block. The tile before is then out of use.
  __device__ Tile next(bool last) {
    const Tile landed{buffer(), present_};
    ptx::wait_for_copies<0>();
    __syncthreads();
    second_buffer_ = !second_buffer_;
    if (!last) fetch();
    return problem_.cache.scaled() ? Tile{widened(landed.rows), landed.present} : landed;
  }

 private:
  __device__ std::byte* buffer() const {
    return memory_ + (second_buffer_ ? kAttendedKeys * buffer_row_bytes(problem_.cache) : 0);
  }

  __device__ void look_ahead() {
    slot_ = slot_of(problem_, row_, key_ - kAttendedKeys, position_);
    position_ = position_of(problem_, row_, key_, end_);
    key_ += kAttendedKeys;
  }

  __device__ void fetch() {
    const Records& cache = problem_.cache;
    const Pages& pages = pages_of(problem_, key_ - 2 * kAttendedKeys);
    const bool held = pages.holds(slot_);
    present_ = ptx::ballot(held);
    const int64_t own_offset = held ? pages.offset(slot_, group_) : 0;
    const int row_bytes = buffer_row_bytes(cache);
    const int filled = cache.powers_apart ? cache.layout.scales_offset
                       : cache.scaled()   ? row_bytes
                                          : 2 * kColumns;
    if (const int at = 4 * warp(); cache.powers_apart && at < Records::kPowerBytes) {
      const int64_t powers =
          pages.offset({slot_.page, pages.tokens}) + slot_.token * Records::kPowerBytes;
      ptx::copy_async<4>(buffer() + (lane() * row_bytes + filled + at),
                         pages.data + (held ? powers + at : 0), held);
    }
    for (int key = warp(); key < kAttendedKeys; key += warps()) {
      const std::byte* record = pages.data + ptx::shuffle(own_offset, key);
      const int real_bytes = (present_ >> key & 1) != 0 ? cache.layout.bytes : 0;
#pragma unroll 1
      for (int at = 16 * lane(); at < filled; at += 16 * kLanes) {
        const bool real = at < real_bytes;
        ptx::copy_async(buffer() + (key * row_bytes + at), record + (real ? at : 0), real);
      }
    }
    ptx::commit_copies();
    look_ahead();
  }

  __device__ float scale_of(const std::byte* record, int column) const {
    const Records& cache = problem_.cache;
    const std::byte* scales = record + cache.layout.scales_offset;
    if (cache.powers_apart) {
      const auto power = static_cast<uint32_t>(scales[column / Records::kCodesPerPower]);
      return power == 0xFF ? NAN : power == 0 ? 0x1p-127F : float_of(power << 23);
    }
    const bool fp8 = cache.layout.format == CacheFormat::kFp8;
    return (&as<float>(scales))[fp8 ? column / kMaxScaleGroup : column / kBlockColumns];
  }

  __device__ static uint32_t to_halves(uint32_t bf16_pair) {
    return ptx::pack<true>(from_bf16(bf16_pair), from_bf16(bf16_pair >> 16));
  }

  __device__ const std::byte* widened(const std::byte* records) const {
    const RecordLayout& layout = problem_.cache.layout;
    const bool fp8 = layout.format == CacheFormat::kFp8;
    const int row_bytes = buffer_row_bytes(problem_.cache);
    std::byte* tile = memory_ + 2 * kAttendedKeys * row_bytes;
#pragma unroll 1
    for (int i = thread(); i < kAttendedKeys * kColumns / 8; i += threads()) {
      const int key = i / (kColumns / 8);
      const int column = i % (kColumns / 8) * 8;
      const std::byte* record = records + key * row_bytes;
      uint4 values{};
      if (column < layout.coded) {
        values = widen<true>(as<uint2>(record + column), fp8, scale_of(record, column));
      } else if (column < layout.coded + layout.tail) {
        const uint32_t* tail = &as<uint32_t>(record + layout.tail_offset);
        tail += (column - layout.coded) / 2;
        values = {tail[0], tail[1], tail[2], tail[3]};
      }
      if constexpr (kHalf)
        values = {to_halves(values.x), to_halves(values.y), to_halves(values.z),
                  to_halves(values.w)};
      as<uint4>(tile + (key * kRowBytes + 2 * column)) = values;
    }
    __syncthreads();
    return tile;
  }

  const Attention& problem_;
  std::byte* memory_;
  int group_;
  int row_;
  int key_;  // This lane's, in the first tile whose position is not yet asked for.
  int end_;
  int position_ = -1;
  Slot slot_;
  uint32_t present_ = 0;
  bool second_buffer_ = false;
};

}  // namespace abyssal::cuda
