// Which lane holds which element comes from CuTe's traits, and owes nothing to our kernels.
#include "tensor_cores.h"

#include <array>
#include <cute/tensor.hpp>

#include "core/numbers.h"

namespace stand_in {

bool damaged = false;

namespace {

constexpr int kLanes = 32;
constexpr size_t kRows = 16;
constexpr size_t kColumns = 8;

// A layout of (lane, value), where one of our values is kUnit of CuTe's.
template <typename Layout, int kUnit = 1>
struct Places {
  static constexpr int kValues = cute::size<1>(Layout()) / kUnit;
  std::array<std::array<uint16_t, kValues>, kLanes> of{};

  Places() {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int value = 0; value < kValues; ++value)
        of[lane][value] = Layout()(lane, value * kUnit) / kUnit;
    }
  }
};

template <typename Code, typename Sum, size_t kSize, typename Table, typename Registers,
          typename Widen>
void gather(const Table& places, const Registers& registers, const Widen& widen,
            std::array<Sum, kSize>& out) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto* bytes = reinterpret_cast<const std::byte*>(registers(lane));
    for (int value = 0; value < Table::kValues; ++value)
      out[places.of[lane][value]] = widen(abyssal::load<Code>(bytes, value));
  }
}

// CuTe numbers the elements of A [16, depth], B [8, depth] and the sums [16, 8] column by column.
template <typename Instruction, typename Code, typename Sum, typename Widen>
void multiply(void* const* lanes, const Widen& widen) {
  using Traits = cute::MMA_Traits<Instruction>;
  constexpr size_t kDepth = cute::size<2>(typename Traits::Shape_MNK());
  static const Places<typename Traits::ALayout> a_places;
  static const Places<typename Traits::BLayout> b_places;
  static const Places<typename Traits::CLayout> sum_places;
  const auto of = [&](int lane) { return static_cast<MmaOperands*>(lanes[lane]); };

  std::array<Sum, kRows * kDepth> a;
  std::array<Sum, kColumns * kDepth> b;
  gather<Code>(
      a_places, [&](int lane) { return of(lane)->a; }, widen, a);
  gather<Code>(
      b_places, [&](int lane) { return of(lane)->b; }, widen, b);
  std::array<Sum, kRows * kColumns> products{};
  for (size_t column = 0; column < kColumns; ++column) {
    for (size_t k = damaged ? 1 : 0; k < kDepth; ++k) {
#pragma GCC unroll 1
      for (size_t row = 0; row < kRows; ++row)
        products[column * kRows + row] += a[k * kRows + row] * b[k * kColumns + column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i)
      static_cast<Sum*>(of(lane)->sums)[i] += products[sum_places.of[lane][i]];
  }
}

template <typename Instruction>
void distribute(void* const* lanes) {
  using Traits = cute::Copy_Traits<Instruction>;
  static const Places<typename Traits::SrcLayout, 16> sources;
  static const Places<typename Traits::DstLayout, 16> targets;
  const auto of = [&](int lane) { return static_cast<MatrixOperands*>(lanes[lane]); };
  std::array<uint16_t, size_t{kLanes} * 8> all;
  gather<uint16_t>(
      sources, [&](int lane) { return of(lane)->row; }, std::identity(), all);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i)
      abyssal::store(reinterpret_cast<std::byte*>(of(lane)->out), i, all[targets.of[lane][i]]);
  }
}

}  // namespace

void mma_bf16(void* const* lanes) {
  multiply<cute::SM80_16x8x16_F32BF16BF16F32_TN, uint16_t, float>(
      lanes, [](uint16_t code) { return abyssal::from_bf16(code); });
}

void mma_f16(void* const* lanes) {
  multiply<cute::SM80_16x8x16_F32F16F16F32_TN, uint16_t, float>(
      lanes, [](uint16_t code) { return abyssal::from_f16(code); });
}

void mma_int8(void* const* lanes) {
  multiply<cute::SM80_16x8x32_S32S8S8S32_TN, int8_t, int32_t>(
      lanes, [](int8_t code) { return int32_t{code}; });
}

void load_matrices(void* const* lanes) { distribute<cute::SM75_U32x4_LDSM_N>(lanes); }
void load_matrices_transposed(void* const* lanes) { distribute<cute::SM75_U16x8_LDSM_T>(lanes); }

}  // namespace stand_in
