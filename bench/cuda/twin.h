#pragma once

#include <cmath>
#include <numeric>

#include "abyssal/ops.h"
#include "backend/cuda/runtime.h"
#include "ops/argument.h"

namespace abyssal::bench {

inline Options on_gpu() {
  Options options;
  options.device = "cuda";
  return options;
}

// The same array on the host and on a GPU.
class Twin {
 public:
  // `pattern` is repeated to fill it.
  template <typename T>
  Twin(const cuda::Stream& stream, ops::DType dtype, const std::vector<int64_t>& shape,
       const std::vector<T>& pattern)
      : host_(ops::make_result(dtype, shape)), device_(host_) {
    const int64_t bytes = std::reduce(shape.begin(), shape.end(),
                                      int64_t{ops::element_bytes(dtype)}, std::multiplies());
    const int64_t step = std::ssize(pattern) * int64_t{sizeof(T)};
    for (int64_t done = 0; done < bytes; done += step)
      std::memcpy(static_cast<char*>(host_.data) + done, pattern.data(),
                  std::min(step, bytes - done));
    device_.owner = cuda::allocate_on(stream.device(), bytes);
    device_.data = device_.owner.get();
    stream.copy(device_.data, host_.data, bytes);
    stream.synchronize();
  }

  const ops::Array& on(bool gpu) const { return gpu ? device_ : host_; }

  // On the host, only the first `count` along the first axis.
  ops::Array on(bool gpu, int64_t count) const {
    ops::Array array = on(gpu);
    if (!gpu) array.shape[0] = count;
    return array;
  }

 private:
  ops::Array host_;
  ops::Array device_;
};

// FlashMLA's measure between a CPU's result and as much of a GPU's. Infinities must coincide.
inline double dissimilarity(const cuda::Stream& stream, const ops::Array& host,
                            const ops::Array& device) {
  const int64_t count = host.shape[0] * host.strides[0];
  std::vector<std::byte> copy(count * ops::element_bytes(host.dtype));
  stream.copy(copy.data(), device.data, std::ssize(copy));
  stream.synchronize();
  const auto at = [&](const void* data, int64_t i) -> double {
    const auto* bytes = static_cast<const std::byte*>(data);
    return host.dtype == ops::DType::kFloat32 ? load<float>(bytes, i)
                                              : from_bf16(load<uint16_t>(bytes, i));
  };
  double error = 0;
  double size = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i % host.strides[host.shape.size() - 2] >= host.shape.back()) continue;
    const double x = at(host.data, i);
    const double y = at(copy.data(), i);
    if (std::isinf(x) && x == y) continue;
    error += (x - y) * (x - y);
    size += x * x + y * y;
  }
  return error / size;
}

}  // namespace abyssal::bench
