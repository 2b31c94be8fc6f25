#include "ops/operators.h"

#include <bit>

#include "backend/devices.h"
#include "core/error.h"

namespace abyssal::ops {

Operators::Impl::Impl(const Options& options)
    : backend(make_backend(choose_kernels(options), choose_threads(options))) {}

void Operators::Impl::reserve(int keys) {
  constexpr int kWidestRecord = 576;
  if (keys <= reserved_keys_) return;
  const auto rounded = static_cast<int>(std::bit_ceil(static_cast<unsigned>(keys)));
  reserved_keys_ = 0;  // Should this fail half way.
  backend->reserve({.context = rounded, .record_width = kWidestRecord});
  reserved_keys_ = rounded;
}

std::span<const PageId> Operators::Impl::pages_in_order(int count) {
  for (auto page = static_cast<PageId>(in_order_.size()); page < count; ++page)
    in_order_.push_back(page);
  return std::span(in_order_).first(count);
}

Operators::Operators(const Options& options) : impl_(std::make_unique<Impl>(options)) {}
Operators::Operators(Operators&&) noexcept = default;
Operators& Operators::operator=(Operators&&) noexcept = default;
Operators::~Operators() = default;

}  // namespace abyssal::ops
