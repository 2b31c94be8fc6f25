// Products of q4 weights with many inputs, by Arm's KleidiAI. Its kernels with float32 scales do
// our arithmetic in our order, so they give the same bits. Both operands are laid out anew for each
// call.
#include <kai/ukernels/matmul/matmul_clamp_f32_qsi8d32p_qai4c32p/kai_matmul_clamp_f32_qsi8d32p4x4_qai4c32p4x4_8x4_neon_dotprod.h>
#include <kai/ukernels/matmul/matmul_clamp_f32_qsi8d32p_qai4c32p/kai_matmul_clamp_f32_qsi8d32p4x8_qai4c32p4x8_8x4_neon_i8mm.h>

#include <cmath>

#include "backend/cpu/arm/tables.h"
#include "core/memory.h"
#include "core/numbers.h"

namespace abyssal::cpu {
namespace {

constexpr int kLeastInputs = 16;  // Fewer would not repay the new layout.
constexpr int64_t kRows = 4;

// One block of four inputs, or of four rows of weights. Codes go in runs of kRun bytes, with the
// rows taking turns. A byte of weights holds columns i and i + 16, signed.
template <int kRun, int kRowBytes>
struct Block {
  uint32_t codes[kRowBytes / kRun][kRows][kRun / 4];
  float offsets[kRows];  // For zero points, which q4 has none of.
  float scales[kRows];

  uint32_t& word(int64_t row, int index) {
    return codes[index / (kRun / 4)][row][index % (kRun / 4)];
  }
};

template <int kRun>
using InputBlock = Block<kRun, kBlockColumns>;
template <int kRun>
using WeightBlock = Block<kRun, kBlockColumns / 2>;

template <int kRun>
void lay_out_inputs(const Product& product, int64_t blocks, InputBlock<kRun>* out) {
  for (int64_t t = 0; t < round_up<int64_t>(product.input_count, kRows); ++t) {
    const auto* input = static_cast<const QuantizedBlock*>(
        product.inputs[std::min<int64_t>(t, product.input_count - 1)]);
    for (int64_t b = 0; b < blocks; ++b) {
      InputBlock<kRun>& block = out[t / kRows * blocks + b];
      for (int i = 0; i < kBlockColumns / 4; ++i)
        block.word(t % kRows, i) =
            load<uint32_t>(reinterpret_cast<const std::byte*>(input[b].codes), i);
      block.offsets[t % kRows] = 0;
      block.scales[t % kRows] = input[b].scale;
    }
  }
}

// The blocks of each four rows are followed by their biases.
template <int kRun>
void lay_out_panel(const std::byte* panel, int64_t blocks, std::byte* out) {
  constexpr uint32_t kLow = 0x0F0F0F0F;
  for (int64_t first = 0; first < kPanelRows; first += kRows) {
    for (int64_t b = 0; b < blocks; ++b, out += sizeof(WeightBlock<kRun>)) {
      const std::byte* source = panel + b * kQ4BlockBytes;
      WeightBlock<kRun> block{};
      for (int64_t row = 0; row < kRows; ++row) {
        block.scales[row] = from_f16(load<uint16_t>(source, first + row)) / 16;
        for (int i = 0; i < 4; ++i) {
          const auto quad = [&](int64_t run) {
            return load<uint32_t>(source + kBlockScaleBytes, run * kPanelRows + first + row) >>
                       i % 2 * 4 &
                   kLow;
          };
          block.word(row, i) = (quad(i / 2) | quad(i / 2 + 2) << 4) ^ 0x88888888U;
        }
      }
      store(out, 0, block);
    }
    out = std::fill_n(out, kRows * sizeof(float), std::byte{0});
  }
}

template <int kRun, auto kKernel>
void multiply_q4(const Product& product) {
  const int64_t blocks = ceil_div(product.columns, kBlockColumns);
  const int64_t input_bytes =
      ceil_div<int64_t>(product.input_count, kRows) * blocks * sizeof(InputBlock<kRun>);
  const int64_t bytes = input_bytes + kPanelRows / kRows * (blocks + 1) * sizeof(WeightBlock<kRun>);
  // A kernel call takes whole rows, which the product's own scratch is too small for.
  thread_local Mapping memory;
  thread_local int64_t room = 0;
  if (bytes > room) {
    memory = Mapping(bytes);
    room = bytes;
  }

  lay_out_inputs(product, blocks, memory.as<InputBlock<kRun>>());
  for (int64_t panel = 0; panel < product.panel_count; ++panel) {
    lay_out_panel<kRun>(product.panels + panel * product.panel_bytes, blocks,
                        memory.data() + input_bytes);
    kKernel(product.input_count, kPanelRows, blocks * kBlockColumns, kBlockColumns, memory.data(),
            memory.data() + input_bytes, product.out + panel * kPanelRows,
            product.out_stride * sizeof(float), sizeof(float), -INFINITY, INFINITY);
  }
}

constexpr SpecialProducts kByDotprod = {
    .least_inputs = kLeastInputs,
    .products = products_of(
        {{WeightFormat::kQ4,
          multiply_q4<4, kai_run_matmul_clamp_f32_qsi8d32p4x4_qai4c32p4x4_8x4_neon_dotprod>}})};
constexpr SpecialProducts kByI8mm = {
    .least_inputs = kLeastInputs,
    .products = products_of(
        {{WeightFormat::kQ4,
          multiply_q4<8, kai_run_matmul_clamp_f32_qsi8d32p4x8_qai4c32p4x8_8x4_neon_i8mm>}})};

}  // namespace

const KernelTable kKleidiDotprodTable = {"kleidiai", &kDotprodIntegers, &kNeonFloats,
                                         Trust::kEmulatedOnly, &kByDotprod};
const KernelTable kKleidiI8mmTable = {"kleidiai", &kI8mmIntegers, &kNeonFloats,
                                      Trust::kEmulatedOnly, &kByI8mm};

}  // namespace abyssal::cpu
