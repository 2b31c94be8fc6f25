#pragma once

#include "backend/cpu/record_tiles.h"

namespace abyssal::cpu {

// Turns latent records into one head's keys [key_up latent | rotary key] and values, a tile at a
// time. For attention in integers, weights in floats are multiplied in 16-bit integers too.
class Expander {
 public:
  // The first `count` records of a sequence.
  struct Latents {
    const std::byte* operator()(int position) const { return cache.record(segment, 0, position); }

    const HostCache& cache;
    const Segment& segment;
    int count;
  };

  static int64_t floats(int record_width, int expanded_width);

  Expander(const Workers& workers, int worker, const Latents& latents, const PackedMatrix& key_up,
           const PackedMatrix& value_up, int head, bool integers, float* scratch);

  // Expands the next tile, if there is one. Then one of the other two gives it.
  bool advance();
  KeyTile tile() const;
  IntegerTile integer_tile();

 private:
  struct Projection {
    const PackedMatrix& weights;
    float* rounded;  // If not null, its rows as queries in integers.
  };

  Projection prepare(const PackedMatrix& weights, bool integers, float*& scratch) const;
  QueryBlock rows_from(const Projection& projection, int64_t row) const;
  float* record(int i) const { return records_ + i * record_stride_; }
  QuantizedBlock* blocks(int64_t i) const;
  void multiply(const Projection& projection, float* out) const;

  const Workers& workers_;
  int worker_;
  const RecordSpec& spec_;
  int head_;
  Projection key_up_;
  Projection value_up_;
  int value_offset_;
  int64_t record_stride_;
  int64_t stride_;
  float* records_;
  float* expanded_;
  QuantizedBlock* blocks_;
  RecordTiles<Latents> tiles_;
  TileSlice* slices_;
};

}  // namespace abyssal::cpu
