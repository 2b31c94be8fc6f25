#pragma once

#include "backend/cuda/experts.h"
#include "backend/cuda/offload/link.h"
#include "backend/cuda/offload/rates.h"
#include "backend/host/host_matrix.h"

namespace abyssal::cuda {

// A layer's routed experts in RAM, or on disk. The model holds it, so it goes before their bytes.
struct OffloadedLayer final : Buffer {
  void* data() const override { return nullptr; }

  // On the device, an expert's matrices lie end to end.
  std::array<const std::byte*, kMlpMatrices> entries_at(const std::byte* place) const {
    return {place, place + bytes_of(0), place + bytes_of(0) + bytes_of(1)};
  }
  int64_t bytes_of(int matrix) const { return round_up(device.like[matrix].layout.bytes(), 64); }

  std::array<std::span<const std::byte>, kMlpMatrices> in_ram(int expert) const {
    const auto bytes = [](const Matrix& matrix) {
      return std::span(host(matrix).data, matrix.layout().bytes());
    };
    const Mlp& mlp = experts[expert];
    return {bytes(*mlp.gate), bytes(*mlp.up), bytes(*mlp.down)};
  }

  std::span<const std::byte> all_in_ram() const {
    const std::byte* first = in_ram(0)[0].data();
    const std::byte* end = first;
    for (int expert = 0; expert < device.count; ++expert) {
      for (const std::span bytes : in_ram(expert)) {
        first = std::min(first, bytes.data());
        end = std::max(end, bytes.data() + bytes.size());
      }
    }
    return {first, end};
  }

  void send(Link& link, int expert, std::byte* place) const {
    for (int matrix = 0; const std::span bytes : in_ram(expert)) {
      link.send(bytes, place);
      place += bytes_of(matrix++);
    }
  }

  std::span<const Mlp> experts;
  DeviceExperts device;         // Its directory has those that are hot.
  int64_t expert_bytes = 0;     // 0: only the CPU can run them.
  int first = 0;                // The number of experts[0] among those of all layers.
  int stream_rows = INT32_MAX;  // No expert with fewer is streamed.
  ExpertRates rates;
  Memory pin;
};

}  // namespace abyssal::cuda
