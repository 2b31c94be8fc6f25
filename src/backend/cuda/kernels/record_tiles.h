// Streams a span's records through shared memory, as tiles of 16-bit rows.
#pragma once

#include "backend/cuda/kernels/plan.h"
#include "backend/cuda/kernels/softmax.h"
#include "backend/cuda/kernels/widen.h"

namespace abyssal::cuda {

constexpr int kTileKeys = kLanes;  // So that each lane finds one.

// Records of 16 bits are copied straight into one of two tiles. Those of 8 bits go into one of two
// buffers as they are, and are widened from there into a single tile. Holes, and columns past a
// record's end, are zeros.
//
// The look-ups of a position and then of its page run a tile ahead each, so nothing waits for them.
template <int kColumns>
class RecordTiles {
 public:
  static constexpr int kRowBytes = 2 * kColumns + 16;  // An odd multiple of 16 spreads the banks.
  static constexpr int kTileBytes = kTileKeys * kRowBytes;

  static constexpr int buffer_row_bytes(const Records& cache) {
    return cache.scaled() ? round_up(cache.layout.bytes, 16) : kRowBytes;
  }
  static constexpr int shared_bytes(const Records& cache) {
    return 2 * kTileKeys * buffer_row_bytes(cache) + (cache.scaled() ? kTileBytes : 0);
  }

  // No thread may still be reading the memory.
  __device__ RecordTiles(const Attention& problem, const Piece& piece, int group, std::byte* memory)
      : problem_(problem),
        memory_(memory),
        group_(group),
        row_(piece.span.first_row),
        table_(problem.rows.data[row_].table),
        key_(piece.first_tile * kTileKeys + lane()),
        end_(min(piece.end_tile * kTileKeys, piece.span.end_key)) {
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
    return memory_ + (second_buffer_ ? kTileKeys * buffer_row_bytes(problem_.cache) : 0);
  }

  __device__ void look_ahead() {
    slot_ = problem_.cache.pages.find(problem_.rows.tables, table_, position_);
    position_ = position_of(problem_, row_, key_, end_);
    key_ += kTileKeys;
  }

  __device__ void fetch() {
    const Records& cache = problem_.cache;
    const bool held = cache.pages.holds(slot_);
    present_ = ptx::ballot(held);
    const int64_t own_offset = held ? cache.pages.offset(slot_, group_) : 0;
    const int row_bytes = buffer_row_bytes(cache);
    const int filled = cache.scaled() ? row_bytes : 2 * kColumns;
    for (int key = warp(); key < kTileKeys; key += warps()) {
      const std::byte* record = cache.pages.data + ptx::shuffle(own_offset, key);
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

  __device__ const std::byte* widened(const std::byte* records) const {
    const RecordLayout& layout = problem_.cache.layout;
    const bool fp8 = layout.format == CacheFormat::kFp8;
    const int row_bytes = buffer_row_bytes(problem_.cache);
    std::byte* tile = memory_ + 2 * kTileKeys * row_bytes;
#pragma unroll 1
    for (int i = thread(); i < kTileKeys * kColumns / 8; i += threads()) {
      const int key = i / (kColumns / 8);
      const int column = i % (kColumns / 8) * 8;
      const std::byte* record = records + key * row_bytes;
      uint4 values{};
      if (column < layout.coded) {
        const int run = fp8 ? column / kMaxScaleGroup : column / kBlockColumns;
        values = widen<true>(as<uint2>(record + column), fp8,
                             (&as<float>(record + layout.scales_offset))[run]);
      } else if (column < layout.coded + layout.tail) {
        const uint32_t* tail = &as<uint32_t>(record + layout.tail_offset);
        tail += (column - layout.coded) / 2;
        values = {tail[0], tail[1], tail[2], tail[3]};
      }
      as<uint4>(tile + (key * kRowBytes + 2 * column)) = values;
    }
    __syncthreads();
    return tile;
  }

  const Attention& problem_;
  std::byte* memory_;
  int group_;
  int row_;
  int table_;
  int key_;  // This lane's, in the first tile whose position is not yet asked for.
  int end_;
  int position_ = -1;
  Slot slot_;
  uint32_t present_ = 0;
  bool second_buffer_ = false;
};

}  // namespace abyssal::cuda
