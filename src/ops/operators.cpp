#include "ops/operators.h"

#include <bit>

#include "core/error.h"
#include "load/devices.h"

namespace abyssal::ops {

Operators::Impl::Impl(const Options& options) {
  const Settings settings(options);
  if (settings.gpu) {
    require_sound_gpu(*settings.gpu);
    gpu = make_gpu(*settings.gpu);
  } else {
    require(settings.is_on_cpu(), "the operators don't run on ", options.device);
    backend = make_backend(choose_kernels(settings), settings.threads);
  }
}

Array Operators::Impl::make_result(DType dtype, std::vector<int64_t> shape,
                                   int row_alignment) const {
  return gpu ? gpu->make_result(dtype, std::move(shape), row_alignment)
             : ops::make_result(dtype, std::move(shape), row_alignment);
}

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

void Operators::use(const CudaStream& stream) {
  require(impl_->gpu != nullptr, "a stream needs operators whose device is cuda");
  impl_->gpu->use(stream);
}

}  // namespace abyssal::ops
