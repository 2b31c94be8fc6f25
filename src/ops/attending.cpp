#include "ops/attending.h"

#include <cmath>

namespace abyssal::ops {
namespace {

constexpr int kQueriesAtOnce = 4096;  // Bounds the scratch for their float32 form.

// Rows that see one key more than the row before join its segment. Rows that see none are in none.
void add_row(Batch& batch, int row, const Keys& keys, bool may_join) {
  if (keys.count == 0) return;
  if (may_join && !batch.segments.empty()) {
    Segment& last = batch.segments.back();
    if (last.pages.data() == keys.pages.data() && last.first_row + last.rows == row &&
        last.length() + 1 == keys.count) {
      last.rows += 1;
      last.pages = keys.pages;
      return;
    }
  }
  batch.segments.push_back({row, 1, keys.count - 1, keys.pages});
}

void attend_rows(Operators::Impl& state, const MlaCall& call, const KeySource& source,
                 const ReportScores& report, int first, int rows, std::byte* out) {
  const Argument& q = call.q;
  const int heads = q.size(2);
  const Tensor queries = state.queries.view<float>(rows, heads * q.size(3)).split_heads(heads);
  const Tensor max_and_lse = state.per_head.view<float>(rows, heads * 2).split_heads(heads);
  const IndexTensor selection = state.per_key.view<int32_t>(rows, source.selection_width);
  ThreadPool& pool = state.backend->pool();

  Batch batch;
  std::vector<bool> empty(rows);
  for (int i = 0; i < rows; ++i) {
    const Keys keys =
        source.keys_of((first + i) / q.size(1), (first + i) % q.size(1), selection.at(i));
    state.reserve(keys.count);
    add_row(batch, i, keys, !call.sparse);
    empty[i] = keys.count == 0;
  }
  pool.run_rows(rows * heads, q.size(3), [&](int i) {
    const int row = first + i / heads;
    q.widen(q.at(row / q.size(1), row % q.size(1), i % heads), queries.at(i / heads, i % heads));
  });

  const Tensor values = queries.columns(0, kValueWidth);
  const Tensor rotary = queries.columns(kValueWidth, q.size(3) - kValueWidth);
  state.backend->prepare(batch);
  state.backend->attend(source.cache(), {0, static_cast<int>(batch.segments.size())},
                        {values, rotary, call.scale, selection, max_and_lse}, values);

  pool.run_rows(rows * heads, kValueWidth, [&](int i) {
    const int row = i / heads;
    const int head = i % heads;
    if (empty[row]) return report(first + row, head, -INFINITY, INFINITY);
    const float log_sum = max_and_lse.at(row, head)[1];
    report(first + row, head, max_and_lse.at(row, head)[0], log_sum);
    const float sink = call.sink ? load<float>(call.sink->at(head)) : -INFINITY;
    narrow({values.at(row, head), kValueWidth}, 1 / (1 + std::exp(sink - log_sum)), q.dtype(),
           out + (int64_t{first} * heads + i) * kValueWidth * 2);
  });
}

}  // namespace

void attend(Operators::Impl& state, const MlaCall& call, const KeySource& source,
            const ReportScores& report, const Array& out) {
  const Argument& q = call.q;
  const int rows = q.size(0) * q.size(1);
  const int step = std::clamp(std::min(kQueriesAtOnce / q.size(2), source.most_rows), 1, 64);
  for (int first = 0; first < rows; first += step) {
    attend_rows(state, call, source, report, first, std::min(step, rows - first),
                static_cast<std::byte*>(out.data));
  }
}

}  // namespace abyssal::ops
