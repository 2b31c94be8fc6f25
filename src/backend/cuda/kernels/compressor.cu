#include "backend/cuda/kernels/compressor.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {
namespace {

struct Pooling {
  Records cache;
  Rows rows;
  Tensor inputs;
  Tensor bias;

  // A page keeps only its latest inputs, in a ring.
  __device__ float* kept(const Row& own, int position) const {
    const int page_tokens = cache.spec.page_tokens;
    const Slot slot{rows.tables[own.table + position / page_tokens],
                    position % page_tokens % cache.pages.tokens};
    return &as<float>(cache.pages.data + cache.pages.offset(slot));
  }

  __device__ float pool(int row, int column, int width) const {
    const Row own = rows.data[row];
    const int ratio = bias.rows;
    if (own.keys == 0 || own.keys % ratio != 0) return 0;
    const auto for_each_input = [&](const auto& body) {
#pragma unroll 4
      for (int position = own.first_key; position < own.keys; ++position) {
        const int back = own.keys - 1 - position;
        const int at = column + (bias.width > width && back < ratio ? width : 0);
        const float* input = back <= own.rank ? inputs.at(row - back) : kept(own, position);
        body(input[at], input[bias.width + at] + bias.at(position % ratio)[at]);
      }
    };
    float largest = -INFINITY;
    for_each_input([&](float, float gate) { largest = fmaxf(largest, gate); });
    float total = 0;
    float sum = 0;
    for_each_input([&](float value, float gate) {
      const float weight = expf(gate - largest);
      total += weight;
      sum = fmaf(weight, value, sum);
    });
    return sum / total;
  }

  // Unless a later row would take its place in the ring.
  __device__ void keep(int row, int column) const {
    const Row own = rows.data[row];
    const int to_page_end = round_up(own.keys, cache.spec.page_tokens) - own.keys + 1;
    if (own.keys > 0 && min(to_page_end, own.left) <= cache.pages.tokens)
      kept(own, own.keys - 1)[column] = inputs.at(row)[column];
  }
};

}  // namespace

// In two launches, since what the first reads, the second may overwrite.
void compress(const Stream& stream, const Records& cache, const Rows& rows, Tensor inputs,
              Tensor bias, Tensor out) {
  const Pooling pooling{cache, rows, inputs, bias};
  for_each_element(stream, rows.count, 1, out.width, [=] __device__(int row, int, int column) {
    out.at(row)[column] = pooling.pool(row, column, out.width);
  });
  for_each_element(stream, rows.count, 1, inputs.width,
                   [=] __device__(int row, int, int column) { pooling.keep(row, column); });
}

}  // namespace abyssal::cuda
