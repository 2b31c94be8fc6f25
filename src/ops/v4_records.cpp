#include "ops/v4_records.h"

#include <bit>
#include <cmath>

namespace abyssal::ops {
namespace {

constexpr int kV4Width = 512;
constexpr int kV4Codes = 448;
constexpr int kCodesPerScale = 64;
constexpr int kV4ValueBytes = 576;
constexpr int kV4ScaleBytes = kV4TokenBytes - kV4ValueBytes;

// [E8M0 scale][E4M3 code]: their product in BF16. A cache uses few scales, so the rows in use stay
// in L1, and a look-up is quicker than arithmetic without the wide instruction sets.
struct ScaledCodes {
  ScaledCodes() {
    for (int scale = 0; scale < 256; ++scale) {
      const float factor = scale == 0xFF ? NAN : std::ldexp(1.0F, scale - 127);
      for (int code = 0; code < 256; ++code) of[scale][code] = to_bf16(from_fp8(code) * factor);
    }
  }

  std::array<std::array<uint16_t, 256>, 256> of;
};

}  // namespace

Argument v4_cache_of(const char* name, const Array& cache) {
  const Argument pages(name, cache, {DType::kUInt8, DType::kInt8, DType::kFloat8E4M3},
                       {"pages", "page size", 1, kV4TokenBytes});
  require(pages.size(1) <= 1 || pages.byte_stride(1) == kV4TokenBytes, "each page of ", name,
          " must be contiguous, but its tokens are ", pages.byte_stride(1), " bytes apart");
  return pages.with_dense_rows();
}

int V4Records::add(const Argument& cache, int slot) {
  const int64_t page_tokens = cache.size(1);
  const int64_t token = slot % cache.size(1);
  const std::byte* page = cache.at(slot / cache.size(1));
  records_.push_back(
      {page + token * kV4ValueBytes, page + page_tokens * kV4ValueBytes + token * kV4ScaleBytes});
  return static_cast<int>(records_.size()) - 1;
}

HostCache V4Records::gather(Operators::Impl& state) {
  static const ScaledCodes products;
  const auto count = static_cast<int>(records_.size());
  // Rounded up, so that a growing sequence seldom needs new scratch.
  const auto room = static_cast<int>(std::bit_ceil(records_.size()));
  const View<uint16_t> page = state.gathered.view<uint16_t>(room, kV4Width);

  state.backend->pool().run_rows(count, kV4Width, [&](int i) {
    // The processor can't guess the next selected record.
    const Record upcoming = records_[std::min(i + 2, count - 1)];
    for (int at = 0; at < kV4ValueBytes; at += 64) __builtin_prefetch(upcoming.values + at);
    __builtin_prefetch(upcoming.scales);

    const auto [values, scales] = records_[i];
    uint16_t* out = page.at(i);
    for (int first = 0; first < kV4Codes; first += kCodesPerScale) {
      const auto& product = products.of[load<uint8_t>(scales, first / kCodesPerScale)];
#pragma GCC unroll 8
      for (int j = first; j < first + kCodesPerScale; ++j)
        out[j] = product[load<uint8_t>(values, j)];
    }
    std::memcpy(out + kV4Codes, values + kV4Codes, kV4ValueBytes - kV4Codes);
  });
  records_.clear();
  return {{RecordSpec::Kind::kLatent, CacheFormat::kBf16, 1, kV4Width, 0},
          {.data = reinterpret_cast<std::byte*>(page.at(0)),
           .page_tokens = room,
           .token_stride = kV4Width * sizeof(uint16_t)}};
}

}  // namespace abyssal::ops
