#include "backend/cuda/kernels/softmax.h"

namespace abyssal::cuda {
namespace {

__device__ float rounded(float value, CacheFormat format) {
  if (format == CacheFormat::kF32) return value;
  return format == CacheFormat::kF16 ? from_f16(to_f16(value)) : from_bf16(to_bf16(value));
}

// A lane scores a key, and then sums its columns over the warp's 32 keys.
__device__ void attend_query(const Attention& problem, int row, int head) {
  const Records& cache = problem.cache;
  const RecordSpec& spec = cache.spec;
  auto* records = shared_array<const std::byte*>();
  float* weights = &as<float>(records + kLanes);
  float* query = weights + kLanes;
  float* sums = query + spec.key_width();
  for (int i = lane(); i < spec.key_width(); i += kLanes)
    query[i] = rounded(query_at(problem, row, head, i), spec.format);
  for (int i = lane(); i < spec.value_width(); i += kLanes) sums[i] = 0;

  const int keys =
      problem.window_keys() + min(problem.rows.data[row].keys, problem.most_cache_keys());
  const int group = head / (problem.heads / spec.groups);
  Softmax softmax;
  for (int first = 0; first < keys; first += kLanes) {
    __syncthreads();
    const Pages& pages = pages_of(problem, first);
    const Slot slot = slot_of(problem, row, first, position_of(problem, row, first + lane(), keys));
    const std::byte* record = nullptr;
    float score = -INFINITY;
    if (pages.holds(slot)) {
      record = pages.data + pages.offset(slot, group);
      float dot = 0;
      for (int i = 0; i < spec.key_width(); ++i)
        dot = fmaf(query[i], rounded(cache.value(record, i), spec.format), dot);
      score = dot * problem.scale * kLog2E;
    }
    const float factor = softmax.raise_to(warp_reduce(score, Largest()));
    records[lane()] = record;
    weights[lane()] = softmax.weight_of(score);
    softmax.total += warp_reduce(weights[lane()], Sum());
    __syncthreads();
    for (int i = lane(); i < spec.value_width(); i += kLanes) {
      float sum = sums[i] * factor;
      for (int key = 0; key < kLanes; ++key) {
        if (records[key] == nullptr) continue;
        const float value = cache.value(records[key], spec.value_offset() + i);
        sum = fmaf(weights[key], rounded(value, spec.format), sum);
      }
      sums[i] = sum;
    }
  }
  const float factor = softmax.finish(problem, row, head, lane() == 0);
  for (int i = lane(); i < spec.value_width(); i += kLanes)
    problem.out.set(row, head, i, sums[i] * factor);
}

}  // namespace

void attend_plainly(const Stream& stream, const Attention& attention) {
  const RecordSpec& spec = attention.cache.spec;
  const int shared_bytes = 12 * kLanes + 4 * (spec.key_width() + spec.value_width());
  for_each_head(stream, attention.rows.count, attention.heads, kLanes, shared_bytes,
                [=] __device__(int row, int head) { attend_query(attention, row, head); });
}

}  // namespace abyssal::cuda
