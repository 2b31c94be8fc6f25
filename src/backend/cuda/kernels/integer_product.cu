// Products with every integer format. Weights go from their own bits to the int8 tensor cores in
// registers, and each part's exact sums are then scaled into floats.
//
// With few rows the time goes to decoding, so each format has a kernel of its own. With many, that
// is a small share, and the formats whose sums are scaled alike branch within one kernel.
#include "backend/cuda/kernels/panel_row.h"
#include "backend/cuda/kernels/product_tiles.h"

namespace abyssal::cuda {
namespace {

// Those that share a kernel for large tiles. q4 and q8 have theirs alone, since they have so little
// to decode that the branch would show.
constexpr FormatSet kin_of(WeightFormat format) {
  if (is_rounded_to(format)) return set_of(format);
  return formats_where([&](const FormatTraits& each) {
    return each.is_integer() && !is_rounded_to(each.format) && each.parts == traits(format).parts &&
           (each.minima.bits > 0) == (traits(format).minima.bits > 0);
  });
}

constexpr int most_step_bytes(FormatSet set, int blocks) {
  int most = 0;
  for (const FormatTraits& each : kFormats) {
    if ((set & set_of(each.format)) == 0) continue;
    const int headers = each.span == ScaleSpan::kRow ? 1 : blocks;
    most = std::max(most, blocks * each.block_bytes() + headers * each.header_bytes());
  }
  return most;
}

// Lane 4g + t has octet t of two rows, and the inputs follow that order.
struct DecodedBlock {
  uint32_t levels[4];
  PartScale parts[2][2];  // [part][row]
};

template <WeightFormat kFormat>
struct DecodeBlock {
  // Block `block` of a step's copy, which is laid out like the start of a panel.
  __device__ static DecodedBlock run(const Weights& weights, const std::byte* step, int first_block,
                                     int block) {
    constexpr int kParts = traits(kFormat).parts;
    constexpr bool kGroups = has_block_groups(kFormat);
    constexpr BlockPlaces kPlaces = BlockPlaces::of({.format = kFormat});
    BlockPlaces places = kPlaces;
    if constexpr (kGroups) places.span_bits = weights.places.span_bits;
    DecodedBlock out{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowDecoder<kFormat> decoder({step + places.header(block), step + places.body(block),
                                         places.in_span(first_block + block), lane() / 4, half,
                                         weights.grid});
      const Octet levels = decoder.levels(lane() % 4);
      out.levels[half] = levels.first;
      out.levels[2 + half] = levels.second;
#pragma unroll
      for (int part = 0; part < kParts; ++part) out.parts[part][half] = decoder.scale(part);
    }
    return out;
  }
};

template <FormatSet kSet, int kStepBlocks_>
struct IntegerFragments : PairedRows {
  static constexpr int kParts = traits(first_of(kSet)).parts;
  static constexpr bool kMinima = traits(first_of(kSet)).minima.bits > 0;
  static constexpr Element kInput = Element::kInt8;
  static constexpr int kStepBlocks = kStepBlocks_;
  static constexpr int kSlices = kStepBlocks;
  static constexpr int kUnrolled = std::has_single_bit(kSet) ? 2 : 1;
  static constexpr int kMostStepBytes = most_step_bytes(kSet, kStepBlocks);

  // It starts with its first block's header, which may lie some steps back.
  static constexpr Step step(const Weights& weights, int index) {
    const BlockPlaces& places = weights.places;
    const int first = index * kStepBlocks;
    return {places.body(first) - places.header_bytes,
            places.body(kStepBlocks - 1) + places.block_bytes, places.header(first),
            places.header_bytes};
  }

  using Panel = DecodedBlock;

  struct Input {
    uint2 codes;
    float4 rows[2];  // The scale, and the sums of the halves.
  };

  __device__ static Panel panel(const Weights& weights, const std::byte* step, int index,
                                int block) {
    return with_format<kSet, DecodeBlock>(weights.layout.format, weights, step, index * kStepBlocks,
                                          block);
  }

  __device__ static Input input(const std::byte* block, int stride) {
    Input loaded{as<uint2>(block + (lane() / 4 * stride + lane() % 4 * 8)), {}};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::byte* after = block + ((lane() % 4 * 2 + row) * stride + kBlockColumns);
      if constexpr (kMinima) {
        loaded.rows[row] = as<float4>(after);
      } else {
        loaded.rows[row].x = as<float>(after);
      }
    }
    return loaded;
  }

  __device__ static void add(float (&sums)[4], const Panel& a, const Input& b) {
    // Starting from the bits of 1.5 * 2^23 leaves a float, and saves the slow conversion.
    constexpr int32_t kBias = 0x4B400000;
    float terms[4] = {};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      // The lanes that hold the other part give zeros.
      const bool own = lane() % 4 * kParts / kOctets == part;
      int32_t dots[4] = {kBias, kBias, kBias, kBias};
      ptx::mma(dots, a.levels, own ? b.codes.x : 0, own ? b.codes.y : 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float dot = float_of(dots[i]) - 0x1.8p23F;
        const float scale = a.parts[part][i / 2].scale;
        terms[i] = part == 0 ? dot * scale : fmaf(dot, scale, terms[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4& row = b.rows[i % 2];
      sums[i] = fmaf(terms[i], row.x, sums[i]);
      if constexpr (kMinima && kParts == 1) {
        sums[i] = fmaf(a.parts[0][i / 2].base, row.y + row.z, sums[i]);
      } else if constexpr (kMinima) {
        sums[i] = fmaf(a.parts[0][i / 2].base, row.y, fmaf(a.parts[1][i / 2].base, row.z, sums[i]));
      }
    }
  }
};

template <WeightFormat kFormat>
void launch_format(const Stream& stream, const ProductParams& params, int heads) {
  if (params.tile_rows > kFewRows)
    return launch_large_tiles<IntegerFragments<kin_of(kFormat), 4>>(stream, params, heads);
  // Narrow weights take longer steps, to keep as many bytes on their way.
  constexpr int kBlocks = traits(kFormat).words() <= 4 ? 8 : 4;
  launch_tiles<Tiling<IntegerFragments<set_of(kFormat), kBlocks>, kFewRows>>(stream, params, heads);
}

template <WeightFormat kFormat>
struct Launcher {
  static constexpr auto run() { return &launch_format<kFormat>; }
};

}  // namespace

void multiply_integers(const Stream& stream, const ProductParams& params, int heads) {
  with_format<kIntegerFormats, Launcher>(params.product.weights.layout.format)(stream, params,
                                                                               heads);
}

}  // namespace abyssal::cuda
