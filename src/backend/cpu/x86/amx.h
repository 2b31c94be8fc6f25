// AMX with 8-bit integers: Sapphire Rapids and later. GCC's intrinsics take a tile's number only as
// a literal, and don't tell the compiler what memory they read.
#pragma once

#include "backend/cpu/kernels/tile_product.h"
#include "backend/cpu/x86/avx512.h"

namespace abyssal::cpu {

template <typename Unit>
struct Amx : Avx512Vnni<Unit> {
  ABYSSAL_INLINE static void configure_tiles(const TileShapes& shapes) {
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }

  ABYSSAL_INLINE static void release_tiles() { asm volatile("tilerelease"); }

  template <int kTile>
  ABYSSAL_INLINE static void zero_tile() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  ABYSSAL_INLINE static void load_tile(const void* memory, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0"
                 :
                 : "i"(kTile), "r"(memory), "r"(stride)
                 : "memory");
  }

  template <int kTile>
  ABYSSAL_INLINE static void store_tile(void* memory, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)"
                 :
                 : "i"(kTile), "r"(memory), "r"(stride)
                 : "memory");
  }

  template <int kSums, int kSigned, int kUnsigned>
  ABYSSAL_INLINE static void dot_tiles() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kSigned), "i"(kUnsigned));
  }
};

}  // namespace abyssal::cpu
