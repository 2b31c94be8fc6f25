// The indexer's scores for int8 keys. Keys are so short that a product would spend a fifth of its
// time on writing results, so each head's are rectified and summed while they are in registers.
#pragma once

#include "backend/cpu/kernels/integer_product.h"

namespace abyssal::cpu {

template <typename Isa, int kHeads, typename Keys, typename F = typename Isa::F>
ABYSSAL_INLINE void add_head_scores(const IndexScores& call, const Product& product,
                                    const Keys& keys, int first, F (&scores)[Keys::kVectors]) {
  const QuantizedBlock* queries[kHeads];
  F products[kHeads][Keys::kVectors];
  ABYSSAL_UNROLL
  for (int h = 0; h < kHeads; ++h) {
    queries[h] = call.queries + (first + h) * call.head_stride;
    ABYSSAL_UNROLL
    for (F& each : products[h]) each = F{};
  }
  int64_t block = 0;
  do {
    Keys::Sums::add_block(keys, keys.open(product, block), queries, block, products);
  } while (++block * kBlockColumns < call.columns);
  ABYSSAL_UNROLL
  for (int h = 0; h < kHeads; ++h) {
    ABYSSAL_UNROLL
    for (int v = 0; v < Keys::kVectors; ++v)
      scores[v] =
          Isa::fma(greater(products[h][v], F{}), splat<F>(call.weights[first + h]), scores[v]);
  }
}

template <typename Isa>
void score_index_keys(const IndexScores& call) {
  constexpr int kVectors = Isa::kRegisters / 8;
  constexpr int kHeads = Isa::kRegisters == 32 ? 4 : 3;
  constexpr int kPanels = kTileKeys / kPanelRows;
  using Keys = typename IntegerFormat<Isa, WeightFormat::kQ8>::template Packed<kVectors>;
  Product product{};
  product.panels = call.panels;
  product.panel_bytes = call.panel_bytes;
  product.panel_count = kPanels;
  product.out = call.out;
  const int passes = (call.heads + kHeads - 1) / kHeads;
  const int64_t share = call.panel_bytes / passes;
  for (int panel = 0; panel < kPanels; panel += Keys::Tile::kPanels) {
    // Each pass fetches a share of the tile that lies next, which is usually the next to be scored.
    Keys keys{{product, panel, 1},
              {kPanels * call.panel_bytes, (1 << Lookahead::kPaceBits) / passes}};
    typename Isa::F scores[kVectors] = {};
    int head = 0;
    for (; head + kHeads <= call.heads; head += kHeads, keys.lookahead.start += share)
      add_head_scores<Isa, kHeads>(call, product, keys, head, scores);
    for (; head < call.heads; ++head) add_head_scores<Isa, 1>(call, product, keys, head, scores);
    for (int v = 0; v < kVectors; ++v) write(keys.tile.output(v), scores[v]);
  }
}

// With narrow sums, keys are better unpacked once for all heads.
template <typename Isa>
consteval auto index_scorer() -> void (*)(const IndexScores&) {
  if constexpr (Isa::kNarrowSums) {
    return nullptr;
  } else {
    return score_index_keys<Isa>;
  }
}

}  // namespace abyssal::cpu
