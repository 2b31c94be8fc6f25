// AMX's tile registers in plain loops. What the processor would fault on throws.
#pragma once

#include <cstring>
#include <stdexcept>

#include "backend/cpu/kernels/tile_product.h"
#include "backend/cpu/x86/avx512.h"

namespace abyssal::cpu {

template <typename Unit>
struct AmxStandIn : Avx512Vnni<Unit> {
  static constexpr int kTiles = 8;

  struct Register {
    int rows = 0;
    int row_bytes = 0;
    uint8_t bytes[16][64] = {};
  };
  static inline thread_local Register registers[kTiles];

  static void fault_unless(bool valid) {
    if (!valid) throw std::logic_error("an AMX instruction would fault");
  }

  static Register& tile(int index) {
    fault_unless(index < kTiles && registers[index].rows > 0 &&
                 registers[index].row_bytes % 4 == 0);
    return registers[index];
  }

  // By the offsets of Intel's manual, and not by the kernel's struct.
  static void configure_tiles(const TileShapes& shapes) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(&shapes);
    for (int i = 0; i < 16; ++i) {
      const int row_bytes = bytes[16 + 2 * i] + 256 * bytes[17 + 2 * i];
      const int rows = bytes[48 + i];
      fault_unless(bytes[i] == (i == 0 ? 1 : 0) && row_bytes <= 64 &&
                   rows <= (i < kTiles ? 16 : 0) && (rows == 0) == (row_bytes == 0));
      if (i < kTiles) registers[i] = {rows, row_bytes};
    }
  }

  static void release_tiles() {
    for (Register& each : registers) each = {};
  }

  template <int kTile>
  static void zero_tile() {
    std::memset(tile(kTile).bytes, 0, sizeof(Register::bytes));
  }

  template <int kTile>
  static void load_tile(const void* memory, int64_t stride) {
    Register& to = tile(kTile);
    for (int row = 0; row < to.rows; ++row)
      std::memcpy(to.bytes[row], static_cast<const char*>(memory) + row * stride, to.row_bytes);
  }

  template <int kTile>
  static void store_tile(void* memory, int64_t stride) {
    const Register& from = tile(kTile);
    for (int row = 0; row < from.rows; ++row)
      std::memcpy(static_cast<char*>(memory) + row * stride, from.bytes[row], from.row_bytes);
  }

  template <int kSums, int kSigned, int kUnsigned>
  static void dot_tiles() {
    using I = typename Avx512Vnni<Unit>::I;
    static_assert(kSums != kSigned && kSums != kUnsigned && kSigned != kUnsigned);
    Register& c = tile(kSums);
    const Register& a = tile(kSigned);
    const Register& b = tile(kUnsigned);
    fault_unless(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
    for (int m = 0; m < c.rows; ++m) {
      for (int64_t k = 0; k < b.rows; ++k) {
        write(c.bytes[m], Avx512Vnni<Unit>::dot(read<I>(c.bytes[m]), read<I>(b.bytes[k]),
                                                splat<I>(read<int32_t>(a.bytes[m] + 4 * k))));
      }
    }
  }
};

}  // namespace abyssal::cpu
