// The host version of the header of this name.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/numbers.h"
#include "machine.h"
#include "tensor_cores.h"

namespace abyssal::cuda::ptx {

inline std::byte* shared_memory() { return stand_in::running->shared; }

inline void require_shared(const void* pointer, size_t bytes) {
  const size_t offset = static_cast<const std::byte*>(pointer) - shared_memory();
  if (offset > stand_in::running->shared_bytes ||
      offset + bytes > stand_in::running->shared_bytes || offset % bytes != 0) {
    stand_in::fault("an address is misaligned, or outside the block's shared memory");
  }
}

// Every lane gets pick(all lanes' values, its own argument).
template <typename T, T (*kPick)(const T* values, int argument)>
T exchange(T value, int argument = 0) {
  struct Operands {
    T value;
    int argument;
  } own{value, argument};
  stand_in::with_warp(
      [](void* const* lanes) {
        T values[32];
        for (int i = 0; i < 32; ++i) values[i] = static_cast<Operands*>(lanes[i])->value;
        for (int i = 0; i < 32; ++i) {
          auto& operands = *static_cast<Operands*>(lanes[i]);
          operands.value = kPick(values, operands.argument);
        }
      },
      &own);
  return own.value;
}

template <typename T>
T pick_lane(const T* values, int lane) {
  return values[lane];
}

inline uint32_t pick_votes(const uint32_t* votes, int /*unused*/) {
  uint32_t bits = 0;
  for (int i = 0; i < 32; ++i) bits |= votes[i] << i;
  return bits;
}

inline uint32_t pick_largest(const uint32_t* values, int /*unused*/) {
  return *std::max_element(values, values + 32);
}

template <typename T>
T shuffle(T value, int source_lane) {
  return exchange<T, pick_lane<T>>(value, source_lane);
}

inline uint32_t ballot(bool vote) { return exchange<uint32_t, pick_votes>(vote ? 1 : 0); }
inline uint32_t warp_max(uint32_t value) { return exchange<uint32_t, pick_largest>(value); }

inline void load_matrices(uint32_t (&out)[4], const void* row,
                          void (*work)(void* const*) = stand_in::load_matrices) {
  require_shared(row, 16);
  stand_in::MatrixOperands operands{{}, out};
  std::memcpy(operands.row, row, 16);
  stand_in::with_warp(work, &operands);
}

inline void load_matrices_transposed(uint32_t (&out)[4], const void* row) {
  load_matrices(out, row, stand_in::load_matrices_transposed);
}

template <bool kHalf = false>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  stand_in::MmaOperands operands{sums, a, {b0, b1}};
  stand_in::with_warp(kHalf ? stand_in::mma_f16 : stand_in::mma_bf16, &operands);
}

inline void mma(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  stand_in::MmaOperands operands{sums, a, {b0, b1}};
  stand_in::with_warp(stand_in::mma_int8, &operands);
}

// The target is spoilt at once, and is filled only when the thread waits for it.
template <int kBytes = 16>
void copy_async(void* to, const void* from, bool real = true) {
  require_shared(to, kBytes);
  if (reinterpret_cast<uintptr_t>(from) % kBytes != 0) stand_in::fault("a source is misaligned");
  std::memset(to, 0xFF, kBytes);
  stand_in::running->copies.push_back(
      {to, real ? from : nullptr, kBytes, stand_in::running->groups});
  stand_in::counts.bytes_fetched += real ? kBytes : 0;
}

inline void commit_copies() { stand_in::running->groups += 1; }

template <int kPending>
void wait_for_copies() {
  std::erase_if(stand_in::running->copies, [](const stand_in::Copy& copy) {
    static constexpr std::byte kZeros[16] = {};
    if (copy.group >= stand_in::running->groups - kPending) return false;
    std::memcpy(copy.to, copy.from != nullptr ? copy.from : kZeros, copy.bytes);
    return true;
  });
}

using stand_in::cluster_barrier;

inline std::byte* in_block(std::byte* local, int rank) {
  return stand_in::shared_memory_of(rank) + (local - shared_memory());
}

template <bool kHalf = false>
uint32_t pack(float first, float second) {
  const auto round = kHalf ? to_f16 : to_bf16;
  return round(first) | uint32_t{round(second)} << 16;
}

inline float from_half(uint32_t bits) { return from_f16(bits); }

inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return pack(from_bf16(a) * from_bf16(b), from_bf16(a >> 16) * from_bf16(b >> 16));
}

inline float rectify(float x) { return x < 0 ? 0 : x; }

inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace abyssal::cuda::ptx
