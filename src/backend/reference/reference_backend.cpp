#include "backend/reference/reference_backend.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/host/host_cache.h"
#include "backend/host/host_index_cache.h"
#include "backend/host/stream_mix.h"
#include "core/thread_pool.h"

namespace abyssal {
namespace {

// Host scratch of [rows, width].
class Table {
 public:
  Table(int rows, int width) : values_(int64_t{rows} * width), rows_(rows), width_(width) {}
  Tensor view() { return Tensor::contiguous(values_.data(), rows_, width_); }
  void append(const Table& more) {
    values_.insert(values_.end(), more.values_.begin(), more.values_.end());
    rows_ += more.rows_;
  }

 private:
  std::vector<float> values_;
  int rows_;
  int width_;
};

double dot(const float* a, const float* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

void round_through_int8(float* values, int count) {
  for (int first = 0; first < count; first += kBlockColumns) {
    const std::span block(values + first, std::min(kBlockColumns, count - first));
    const float scale = max_magnitude(block) / 127;
    const float inverse = inverse_scale(scale);
    for (float& value : block) value = std::nearbyint(value * inverse) * scale;
  }
}

// What a product rounds.
enum class Precision : uint8_t { kNative, kBf16Inputs, kBf16Operands, kExact };

Precision precision_of(const Rounding& rounding, Precision if_whole_products) {
  if (rounding.whole_products) return if_whole_products;
  return rounding.products ? Precision::kBf16Inputs : Precision::kNative;
}

float through_bf16(float value) { return from_bf16(to_bf16(value)); }

// out[row, out_head] = weight[head] x[row, x_head].
void multiply(ThreadPool& pool, Precision precision, Tensor x, int x_head,
              const PackedMatrix& weight, int head, Tensor out, int out_head) {
  const WeightFormat format = weight.layout.format;
  const bool narrow_floats = format == WeightFormat::kFp8 || format == WeightFormat::kBf16;
  const bool bf16_weights =
      precision == Precision::kBf16Operands && (narrow_floats || is_integer(format));
  const bool bf16_inputs = bf16_weights || (precision == Precision::kBf16Inputs && narrow_floats);
  const bool int8_inputs = is_integer(format) && !bf16_inputs && precision != Precision::kExact;
  Table inputs(x.rows, x.width);
  for (int row = 0; row < x.rows; ++row) {
    std::transform(x.at(row, x_head), x.at(row, x_head) + x.width, inputs.view().at(row),
                   [&](float value) { return bf16_inputs ? through_bf16(value) : value; });
    if (int8_inputs) round_through_int8(inputs.view().at(row), x.width);
  }
  pool.run(weight.layout.rows, [&](int output, int) {
    std::vector<float> weights(x.width);
    weight.unpack_row(head, output, weights.data());
    if (bf16_weights) std::ranges::transform(weights, weights.begin(), through_bf16);
    for (int row = 0; row < x.rows; ++row) {
      out.at(row, out_head)[output] =
          static_cast<float>(dot(weights.data(), inputs.view().at(row), x.width));
    }
  });
}

std::vector<int32_t> attended_positions(const RecordSpec& spec, const Segment& segment, int index,
                                        IndexTensor selection) {
  const int end =
      spec.records_in(spec.bidirectional ? segment.length() : segment.cached + index + 1);
  std::vector<int32_t> positions(spec.window > 0 ? std::min(end, spec.window) : end);
  std::iota(positions.begin(), positions.end(), end - std::ssize(positions));
  if (selection.width > 0) {
    positions.resize(std::min<size_t>(positions.size(), selection.width));
    std::copy_n(selection.at(segment.first_row + index), positions.size(), positions.begin());
  }
  return positions;
}

std::vector<int32_t> counting(int count) {
  std::vector<int32_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

// In rising order, with ties going to the lowest.
void keep_best(std::vector<int32_t> among, std::span<const float> scores, std::span<int32_t> out) {
  std::ranges::stable_sort(among, [&](int a, int b) { return scores[a] > scores[b]; });
  among.resize(std::min(among.size(), out.size()));
  std::ranges::sort(among);
  std::ranges::copy(among, out.begin());
}

Table read_records(const HostCache& cache, const Segment& segment, int group,
                   const std::vector<int32_t>& positions) {
  Table records(static_cast<int>(positions.size()), cache.spec().width());
  for (int i = 0; const int32_t position : positions)
    cache.layout().decode(cache.record(segment, group, position), records.view().at(i++));
  return records;
}

void round_to(CacheFormat format, Tensor x) {
  for (int row = 0; format != CacheFormat::kF32 && row < x.rows; ++row) {
    for (float& value : std::span(x.at(row), x.width))
      value = format == CacheFormat::kF16 ? from_f16(to_f16(value)) : through_bf16(value);
  }
}

// Over all rows of `values`. Keys come in the same two parts as the queries.
void attend_query(CacheFormat operands, int row, int head, const Queries& queries,
                  Tensor first_keys, Tensor second_keys, Tensor values, Tensor out) {
  Table table(1, first_keys.width + second_keys.width);
  float* first = table.view().data;
  float* second = std::copy_n(queries.first.at(row, head), first_keys.width, first);
  std::copy_n(queries.second.at(row, head), second_keys.width, second);
  round_to(operands, table.view());
  std::vector<double> scores(values.rows);
  for (int key = 0; key < values.rows; ++key) {
    scores[key] = queries.scale * (dot(first, first_keys.at(key), first_keys.width) +
                                   dot(second, second_keys.at(key), second_keys.width));
  }
  const double largest = *std::max_element(scores.begin(), scores.end());
  double total = queries.sinks.width > 0 ? std::exp(queries.sinks.data[head] - largest) : 0;
  std::vector<double> sums(values.width);
  for (int key = 0; key < values.rows; ++key) {
    const double weight = std::exp(scores[key] - largest);
    total += weight;
    for (int i = 0; i < values.width; ++i) sums[i] += weight * values.at(key)[i];
  }
  for (int i = 0; i < values.width; ++i) out.at(row, head)[i] = static_cast<float>(sums[i] / total);
  if (queries.max_and_lse.width == 0) return;
  queries.max_and_lse.at(row, head)[0] = static_cast<float>(largest);
  queries.max_and_lse.at(row, head)[1] = static_cast<float>(largest + std::log(total));
}

void score_row(const Rounding& rounding, const KeyRun& run, Tensor queries, Tensor head_weights,
               int row, float* out) {
  const Tensor heads{queries.at(row), queries.heads, 1, queries.width, queries.head_stride};
  ThreadPool alone(1);
  Table products(heads.rows, kPageTokens);
  std::vector<std::byte> scratch(run.keys.layout().bytes());
  for (int position = 0; position < run.count; ++position) {
    if (position % kPageTokens == 0)
      multiply(alone, precision_of(rounding, Precision::kExact), heads, 0,
               run.tile(position / kPageTokens, scratch.data()), 0, products.view(), 0);
    double score = 0;
    for (int head = 0; head < heads.rows; ++head) {
      score += double{head_weights.at(row)[head]} *
               std::max(products.view().at(head)[position % kPageTokens], 0.0F);
    }
    out[position] = static_cast<float>(score);
  }
}

}  // namespace

void ReferenceBackend::add(Tensor x, float factor, Tensor sum) {
  for (int row = 0; row < sum.rows; ++row) {
    for (int i = 0; i < sum.width; ++i) sum.at(row)[i] += factor * x.at(row)[i];
  }
}

void ReferenceBackend::silu_multiply(Tensor gate, Tensor up, float limit) {
  for (int row = 0; row < gate.rows; ++row) {
    for (int i = 0; i < gate.width; ++i) {
      const double x = std::min(gate.at(row)[i], limit);
      const double y = std::clamp(up.at(row)[i], -limit, limit);
      gate.at(row)[i] = static_cast<float>(x / (1 + std::exp(-x)) * y);
    }
  }
}

void ReferenceBackend::rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) {
  for (int row = 0; row < x.rows; ++row) {
    for (int head = 0; head < x.heads; ++head) {
      const float* values = x.at(row, head);
      const double rms = std::sqrt(dot(values, values, x.width) / x.width + epsilon);
      for (int i = 0; i < x.width; ++i) {
        out.at(row, head)[i] = static_cast<float>(values[i] / rms * weight.data[i]);
      }
    }
  }
}

void ReferenceBackend::linear(Tensor x, const Matrix& weight, Tensor out) {
  for (int head = 0; head < x.heads; ++head) {
    multiply(pool(), precision_of(capabilities().rounding, Precision::kBf16Operands), x, head,
             host(weight), head, out, head);
  }
}

void ReferenceBackend::linear_in_part(Tensor x, const Matrix& weight,
                                      std::span<const int32_t> panels, Tensor out) {
  linear(x, weight, out);
  for (int i = 0; i < out.width; ++i) {
    if (std::ranges::binary_search(panels, i / kPanelRows)) continue;
    for (int row = 0; row < out.rows; ++row) out.at(row)[i] = kLeftOut;
  }
}

CacheFormat ReferenceBackend::operand_format(const RecordSpec& spec) const {
  if (!capabilities().rounding.attention || spec.format == CacheFormat::kF32)
    return CacheFormat::kF32;
  return spec.format == CacheFormat::kF16 ? spec.format : CacheFormat::kBf16;
}

void ReferenceBackend::attend(const KvCache& cache, SegmentRange range, const Queries& queries,
                              Tensor out) {
  const RecordSpec& spec = host(cache).spec();
  const int heads_per_group = out.heads / spec.groups;
  for (const Segment& segment : segments(range)) {
    for (int index = 0; index < segment.rows; ++index) {
      const int row = segment.first_row + index;
      const std::vector<int32_t> positions =
          attended_positions(spec, segment, index, queries.selection);
      for (int group = 0; group < spec.groups; ++group) {
        Table table = read_records(host(cache), segment, group, positions);
        const Tensor records = table.view();
        round_to(operand_format(spec), records);
        pool().run(heads_per_group, [&](int member, int) {
          attend_query(operand_format(spec), row, group * heads_per_group + member, queries,
                       records.columns(0, queries.first.width),
                       records.columns(queries.first.width, queries.second.width),
                       records.columns(spec.value_offset(), spec.value_width()), out);
        });
      }
    }
  }
}

void ReferenceBackend::attend_expanded(const KvCache& cache, SegmentRange range,
                                       const Queries& queries, const Matrix& key_up,
                                       const Matrix& value_up, Tensor out) {
  const RecordSpec& spec = host(cache).spec();
  for (const Segment& segment : segments(range)) {
    Table records = read_records(host(cache), segment, 0,
                                 attended_positions(spec, segment, segment.rows - 1, {}));
    const Tensor latents = records.view().columns(0, spec.first_width);
    const Tensor rotary_keys = records.view().columns(spec.first_width, spec.second_width);
    const CacheFormat operands = operand_format(spec);
    round_to(operands, rotary_keys);
    pool().run(out.heads, [&](int head, int) {
      Table keys(segment.length(), key_up.layout().rows);
      Table values(segment.length(), value_up.layout().rows);
      ThreadPool alone(1);
      const Precision precision = precision_of(capabilities().rounding, Precision::kExact);
      multiply(alone, precision, latents, 0, host(key_up), head, keys.view(), 0);
      multiply(alone, precision, latents, 0, host(value_up), head, values.view(), 0);
      round_to(operands, keys.view());
      round_to(operands, values.view());
      for (int index = 0; index < segment.rows; ++index) {
        attend_query(operands, segment.first_row + index, head, queries, keys.view(), rotary_keys,
                     values.view().first_rows(segment.cached + index + 1), out);
      }
    });
  }
}

void ReferenceBackend::attend_windowed(const KvCache& window, const KvCache* entries,
                                       SegmentRange range, const Queries& queries, Tensor out) {
  const CacheFormat operands = operand_format(window.spec());
  for (const Segment& segment : segments(range)) {
    for (int index = 0; index < segment.rows; ++index) {
      const auto read = [&](const KvCache& cache, IndexTensor selection) {
        return read_records(host(cache), segment, 0,
                            attended_positions(cache.spec(), segment, index, selection));
      };
      Table table = read(window, {});
      if (entries != nullptr) table.append(read(*entries, queries.selection));
      const Tensor records = table.view();
      round_to(operands, records);
      pool().run(out.heads, [&](int head, int) {
        attend_query(operands, segment.first_row + index, head, queries,
                     records.columns(0, queries.first.width),
                     records.columns(queries.first.width, queries.second.width), records, out);
      });
    }
  }
}

void ReferenceBackend::pool_inputs(std::span<const PooledInput> inputs,
                                   std::span<float> out) const {
  for (size_t c = 0; c < out.size(); ++c) {
    const auto logit = [&](const PooledInput& input) {
      return double{input.gates[c]} + input.bias[c];
    };
    const double largest = logit(std::ranges::max(inputs, {}, logit));
    double total = 0;
    double sum = 0;
    for (const PooledInput& input : inputs) {
      total += std::exp(logit(input) - largest);
      sum += std::exp(logit(input) - largest) * input.values[c];
    }
    out[c] = static_cast<float>(sum / total);
  }
}

void ReferenceBackend::weigh_streams(Tensor streams, const StreamWeights& weights,
                                     const StreamSpec& spec, Tensor mix) {
  const int width = streams.heads * streams.width;
  pool().run(mix.rows, [&](int row, int) {
    const float* x = streams.at(row);
    const double rms = std::sqrt(dot(x, x, width) / width + spec.norm_epsilon);
    for (int i = 0; i < mix.width; ++i)
      mix.at(row)[i] = static_cast<float>(dot(x, weights.projection.at(i), width) / rms);
    finish_mix(weights, spec, {mix.at(row), mix.at(row) + mix.width});
  });
}

void ReferenceBackend::read_streams(Tensor streams, Tensor mix, Tensor out) {
  for (int row = 0; row < out.rows; ++row) {
    for (int c = 0; c < out.width; ++c) {
      double sum = 0;
      for (int i = 0; i < streams.heads; ++i) sum += double{mix.at(row)[i]} * streams.at(row, i)[c];
      out.at(row)[c] = static_cast<float>(sum);
    }
  }
}

void ReferenceBackend::write_streams(Tensor branch, Tensor mix, Tensor streams) {
  const int64_t n = streams.heads;
  for (int row = 0; row < branch.rows; ++row) {
    const float* write = mix.at(row) + n;
    const float* carry = write + n;
    for (int c = 0; c < branch.width; ++c) {
      double sums[kMaxStreams];
      for (int j = 0; j < n; ++j) {
        sums[j] = double{write[j]} * branch.at(row)[c];
        for (int i = 0; i < n; ++i) sums[j] += double{carry[i * n + j]} * streams.at(row, i)[c];
      }
      for (int j = 0; j < n; ++j) streams.at(row, j)[c] = static_cast<float>(sums[j]);
    }
  }
}

void ReferenceBackend::score_keys(const KeyRun& run, Tensor queries, Tensor head_weights,
                                  Tensor out) {
  pool().run(queries.rows, [&](int row, int) {
    score_row(capabilities().rounding, run, queries, head_weights, row, out.at(row));
  });
}

void ReferenceBackend::select_in_levels(const KvCache& cache, SegmentRange range, Tensor queries,
                                        Tensor head_weights, const Candidates& candidates,
                                        IndexTensor out) {
  for (const Segment& segment : segments(range)) {
    pool().run(segment.rows, [&](int index, int) {
      const int row = segment.first_row + index;
      const int visible = cache.spec().records_in(segment.cached + index + 1);
      std::vector<float> scores(visible);
      score_row(capabilities().rounding, {host_index(cache), segment.pages, visible}, queries,
                head_weights, row, scores.data());
      std::ranges::replace_if(
          scores, [](float score) { return std::isnan(score); }, INFINITY);

      std::vector<int32_t> keys = counting(visible);
      const int size = candidates.block_keys;
      if (size > 0 && ceil_div(visible, size) > candidates.blocks.width) {
        const std::span blocks(candidates.blocks.at(row), candidates.blocks.width);
        if (candidates.are_given) {
          std::erase_if(keys, [&](int key) { return std::ranges::count(blocks, key / size) == 0; });
        } else {
          std::vector<float> peaks(ceil_div(visible, size) - 1, -INFINITY);
          for (int key = 0; key < std::ssize(peaks) * size; ++key)
            peaks[key / size] = std::max(peaks[key / size], scores[key]);
          blocks.back() = static_cast<int32_t>(peaks.size());
          keep_best(counting(blocks.back()), peaks, blocks.first(blocks.size() - 1));
        }
      }
      keep_best(keys, scores, {out.at(row), out.at(row) + out.width});
    });
  }
}

}  // namespace abyssal
