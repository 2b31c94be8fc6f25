#include "backend/host/host_backend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backend/host/host_cache.h"
#include "backend/host/host_index_cache.h"
#include "backend/host/router.h"
#include "core/memory.h"
#include "parallel/process_group.h"

namespace abyssal {
namespace {

class HostBuffer final : public Buffer {
 public:
  explicit HostBuffer(int64_t bytes) : memory_(bytes) {}
  void* data() const override { return memory_.data(); }

 private:
  Mapping memory_;
};

int64_t scratch_floats(const Limits& limits) {
  return round_up(std::max(limits.record_width, router_scratch_floats(limits.experts)),
                  kBlockColumns);
}

// The records [begin, end) that a segment's rows write.
struct NewRecords {
  NewRecords(const Segment& segment, int ratio)
      : segment(segment),
        ratio(ratio),
        begin(segment.cached / ratio),
        end(segment.length() / ratio) {}

  int row_of(int position) const {
    return segment.first_row + (position + 1) * ratio - 1 - segment.cached;
  }

  const Segment& segment;
  int ratio;
  int begin;
  int end;
};

// Pair i is (x[i * step], x[i * step + gap]).
template <int kStep>
void rotate(float* x, int gap, const float* cosines, const float* sines, int pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float u = x[i * kStep];
    const float v = x[i * kStep + gap];
    x[i * kStep] = u * cosines[i] - v * sines[i];
    x[i * kStep + gap] = u * sines[i] + v * cosines[i];
  }
}

// The sum of a[i] * b[i] * c(i), in lanes, which the compiler may vectorise.
template <typename Third>
double sum_of_products(const float* a, const float* b, const Third& c, int count) {
  constexpr int kLanes = 16;
  std::array<float, kLanes> sums{};
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    for (int i = first; i < first + kLanes; ++i) sums[i - first] += a[i] * b[i] * c(i);
  }
  for (int i = first; i < count; ++i) sums[0] += a[i] * b[i] * c(i);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

HostBackend::HostBackend(std::string name, const Rounding& rounding, int threads) : pool_(threads) {
  using namespace optional_operation;
  declare({.name = std::move(name),
           .multiplies = [](WeightFormat) { return true; },
           .operations = {kLinearInPart, kLayerNorm, kHadamard, kAttendExpanded, kSelect, kCompress,
                          kStreams, kRouteByToken, kClampedSwiglu, kSelectInLevels, kRecall,
                          kBidirectional},
           .rounding = rounding});
}

std::unique_ptr<Buffer> HostBackend::allocate(int64_t bytes) {
  return std::make_unique<HostBuffer>(bytes);
}

void HostBackend::upload(std::span<const std::byte> host, void* device) {
  std::copy(host.begin(), host.end(), static_cast<std::byte*>(device));
}

void HostBackend::download(const void* device, std::span<std::byte> host) {
  std::copy_n(static_cast<const std::byte*>(device), host.size(), host.begin());
}

std::unique_ptr<Matrix> HostBackend::load(const PackedMatrix& matrix) {
  return std::make_unique<HostMatrix>(matrix);
}

std::unique_ptr<KvCache> HostBackend::make_cache(const RecordSpec& spec, int pages) {
  if (spec.kind == RecordSpec::Kind::kIndexKey)
    return std::make_unique<HostIndexCache>(spec, pages);
  return std::make_unique<HostCache>(spec, pages);
}

int64_t HostBackend::record_bytes(const RecordSpec& spec) const {
  if (spec.kind == RecordSpec::Kind::kIndexKey)
    return HostIndexCache::tile_layout(spec).bytes() / kPageTokens;
  return int64_t{spec.groups} * RecordLayout(spec).bytes;
}

int64_t HostBackend::scratch_bytes(const Limits& limits) const {
  return pool_.size() * scratch_floats(limits) * int64_t{sizeof(float)} +
         ExpertStream::scratch_bytes(limits);
}

void HostBackend::reserve(const Limits& limits) {
  scratch_.resize(pool_.size() * scratch_floats(limits));
  stream_.reserve(limits);
}

std::unique_ptr<Communicator> HostBackend::connect(ProcessGroup& group) {
  return group.host_communicator(pool_);
}

void HostBackend::embed(const Matrix& table, IndexTensor tokens, Tensor out) {
  pool_.run_rows(out.rows, out.width, [&](int row) {
    if (*tokens.at(row) >= 0) return host(table).unpack_row(0, *tokens.at(row), out.at(row));
    std::fill_n(out.at(row), out.width, 0.0F);
  });
}

void HostBackend::gather_rows(Tensor x, IndexTensor rows, Tensor out) {
  pool_.run_rows(out.rows, out.width,
                 [&](int row) { std::copy_n(x.at(*rows.at(row)), out.width, out.at(row)); });
}

void HostBackend::layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) {
  pool_.run_rows(x.rows, x.width, [&](int row) {
    const std::span values(x.at(row), x.width);
    const double mean = std::accumulate(values.begin(), values.end(), 0.0) / x.width;
    double squares = 0;
    for (const float value : values) squares += (value - mean) * (value - mean);
    const double factor = 1 / std::sqrt(squares / x.width + epsilon);
    for (int i = 0; i < x.width; ++i)
      values[i] = static_cast<float>((values[i] - mean) * factor * weight.data[i] + bias.data[i]);
  });
}

void HostBackend::hadamard(Tensor x) {
  const int size = x.width & -x.width;
  const float factor = 1 / std::sqrt(static_cast<float>(size));
  pool_.run_rows(x.rows * x.heads, 4 * x.width, [&](int index) {
    const std::span values(x.at(index / x.heads, index % x.heads), x.width);
    for (float& value : values) value *= factor;
    for (int half = 1; half < size; half *= 2) {
      for (int first = 0; first < x.width; first += 2 * half) {
        for (int i = first; i < first + half; ++i) {
          const float sum = values[i] + values[i + half];
          values[i + half] = values[i] - values[i + half];
          values[i] = sum;
        }
      }
    }
  });
}

void HostBackend::rope(Tensor x, Tensor angles, RopeLayout layout) {
  const int pairs = x.width / 2;
  pool_.run_rows(x.rows, x.heads * x.width, [&](int row) {
    const float* cosines = angles.at(row);
    for (int head = 0; head < x.heads; ++head) {
      if (layout == RopeLayout::kInterleaved) {
        rotate<2>(x.at(row, head), 1, cosines, cosines + pairs, pairs);
      } else {
        rotate<1>(x.at(row, head), pairs, cosines, cosines + pairs, pairs);
      }
    }
  });
}

void HostBackend::route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) {
  pool_.run(logits.rows, [&](int row, int worker) {
    route_row(spec, {logits.at(row), logits.at(row) + logits.width}, bias.data, scratch(worker),
              {out.experts.at(row), out.experts.at(row) + out.experts.width}, out.weights.at(row));
  });
}

void HostBackend::route_by_token(Tensor logits, IndexTensor table, IndexTensor tokens,
                                 const RouterSpec& spec, const Routing& out) {
  pool_.run(logits.rows, [&](int row, int) {
    const std::span<const int32_t> experts(table.at(*tokens.at(row)), table.width);
    std::ranges::copy(experts, out.experts.at(row));
    weigh_experts(spec, {logits.at(row), logits.at(row) + logits.width}, experts,
                  out.weights.at(row));
  });
}

void HostBackend::recall(Tensor memory, Tensor weights, float epsilon, Tensor streams) {
  const int width = streams.width;
  const auto rms = [&](const float* x) {
    return std::sqrt(sum_of_products(
                         x, x, [](int) { return 1.0F; }, width) /
                         width +
                     epsilon);
  };
  pool_.run_rows(streams.rows * streams.heads, 4 * width, [&](int index) {
    const int row = index / streams.heads;
    const int stream = index % streams.heads;
    float* x = streams.at(row, stream);
    const float* key = memory.at(row, stream);
    const float* weight = weights.at(stream);
    const double match = sum_of_products(
                             x, key, [&](int i) { return weight[i]; }, width) /
                         (rms(x) * rms(key) * std::sqrt(width));
    const double root = std::copysign(std::sqrt(std::max(std::abs(match), 1e-6)), match);
    const auto gate = static_cast<float>(1 / (1 + std::exp(-root)));
    const float* value = memory.at(row, streams.heads);
    for (int i = 0; i < width; ++i) x[i] += gate * value[i];
  });
}

void HostBackend::write_cache(KvCache& cache, Tensor first, Tensor second) {
  const HostCache& records = host(cache);
  for (const Segment& segment : batch_->segments) {
    const NewRecords written(segment, cache.spec().ratio);
    pool_.run(written.end - written.begin, [&](int index, int worker) {
      const int position = written.begin + index;
      const int row = written.row_of(position);
      float* values = scratch(worker);
      for (int group = 0; group < first.heads; ++group) {
        std::copy_n(second.at(row, group), second.width,
                    std::copy_n(first.at(row, group), first.width, values));
        records.layout().encode(values, records.record(segment, group, position));
      }
    });
  }
}

void HostBackend::finish_experts(const ExpertWork& work, Tensor out) {
  work.on_disk != nullptr ? stream_.run(work, out) : Backend::finish_experts(work, out);
}

void HostBackend::write_index_keys(KvCache& cache, Tensor keys) {
  // Neighbouring keys share cache lines, so a task takes a whole tile.
  for (const Segment& segment : batch_->segments) {
    const NewRecords written(segment, cache.spec().ratio);
    const int first_tile = written.begin / kPageTokens;
    pool_.run(ceil_div(written.end, kPageTokens) - first_tile, [&](int task, int worker) {
      const int begin = (first_tile + task) * kPageTokens;
      for (int position = std::max(begin, written.begin);
           position < std::min(begin + kPageTokens, written.end); ++position) {
        host_index(cache).write(segment, position, keys.at(written.row_of(position)),
                                scratch(worker));
      }
    });
  }
}

// Segments go in order, since one may read what the one before it leaves in the cache.
void HostBackend::compress(KvCache& cache, Tensor inputs, Tensor bias, Tensor out) {
  const RecordSpec& spec = cache.spec();
  const int ratio = bias.rows;
  const bool overlaps = bias.width > out.width;
  for (const Segment& segment : batch_->segments) {
    const auto kept = [&](int position) {
      return reinterpret_cast<float*>(host(cache).record(segment, 0, position));
    };
    const auto given = [&](int position) {
      return inputs.at(segment.first_row + position - segment.cached);
    };

    pool_.run_rows(segment.rows, inputs.width, [&](int index) {
      const std::span result(out.at(segment.first_row + index), out.width);
      const int end = segment.cached + index + 1;
      if (end % ratio != 0) return std::fill(result.begin(), result.end(), 0.0F);
      PooledInput group[kMaxPooledInputs];
      size_t count = 0;
      for (int position = std::max(end - spec.window, 0); position < end; ++position) {
        const int half = overlaps && position >= end - ratio ? out.width : 0;
        const float* values = (position < segment.cached ? kept(position) : given(position)) + half;
        group[count++] = {values, values + bias.width, bias.at(position % ratio) + half};
      }
      pool_inputs({group, count}, result);
    });

    pool_.run_rows(segment.rows, inputs.width, [&](int index) {
      const int position = segment.cached + index;
      const int page_end = std::min(round_up(position + 1, spec.page_tokens), segment.length());
      if (page_end - position <= spec.page_records())
        std::copy_n(given(position), inputs.width, kept(position));
    });
  }
}

}  // namespace abyssal
