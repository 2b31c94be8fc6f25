#include "backend/cpu/experts.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/host/host_backend.h"

namespace abyssal::cpu {
namespace {

bool takes_int8(const Matrix& weights) { return is_integer(weights.layout().format); }

// The bytes that the first `columns` values of a row take, as the input of `weights`.
int64_t input_bytes(const Matrix& weights, int columns) {
  return takes_int8(weights) ? ceil_div(columns, kBlockColumns) * sizeof(QuantizedBlock)
                             : columns * sizeof(float);
}

int64_t most_rows(const Limits& limits) { return std::max(limits.rows, limits.expert_rows); }

}  // namespace

int64_t Experts::scratch_bytes(const Limits& limits) {
  return most_rows(limits) * limits.hidden_width * sizeof(float);
}

void Experts::reserve(const Limits& limits) {
  hidden_ = Mapping(scratch_bytes(limits));
  members_.resize(most_rows(limits) * (limits.experts_per_token + 1));
  cursors_.resize(limits.experts + 1);
  experts_.reserve(limits.experts + 1);
}

void Experts::add_task(const Mlp& mlp, int first_member, int end_member) {
  if (first_member == end_member) return;
  std::byte* hidden = hidden_.data();
  if (!experts_.empty()) {
    hidden =
        experts_.back().hidden + experts_.back().members.size() * experts_.back().hidden_stride;
  }
  experts_.push_back({&mlp,
                      std::span(members_).subspan(first_member, end_member - first_member),
                      hidden,
                      input_bytes(*mlp.down, mlp.down->layout().columns),
                      {},
                      0});
}

void Experts::group_by_expert(const ExpertWork& work) {
  experts_.clear();
  const int rows = work.x.rows;
  const int shared_members = work.shared != nullptr ? rows : 0;
  for (int row = 0; row < shared_members; ++row) members_[row] = {row, 1};
  if (work.shared != nullptr) add_task(*work.shared, 0, rows);

  const std::span cursors = std::span(cursors_).first(work.routed.size());
  std::fill(cursors.begin(), cursors.end(), 0);
  work.for_each_choice([&](int expert, int, float) { ++cursors[expert]; });
  for (int expert = 0, first = shared_members; int& cursor : cursors) {
    add_task(work.routed[expert++], first, first + cursor);
    first += std::exchange(cursor, first);
  }
  work.for_each_choice([&](int expert, int row, float weight) {
    members_[cursors[expert]++] = {row, weight};
  });
}

void Experts::activate(const ExpertWork& work) {
  group_by_expert(work);
  inputs_.stage(workers_, work.x, std::ranges::any_of(experts_, [](const ExpertTask& expert) {
                  return takes_int8(*expert.mlp->gate) || takes_int8(*expert.mlp->up);
                }));

  const auto size_of = [](const ExpertTask& expert) {
    return std::ssize(expert.members) * expert.mlp->gate->layout().panels();
  };
  const int64_t total =
      std::transform_reduce(experts_.begin(), experts_.end(), int64_t{0}, std::plus(), size_of);
  int tasks = 0;
  for (ExpertTask& expert : experts_) {
    const int64_t wanted = ceil_div(size_of(expert) * workers_.count() * kTasksPerThread, total);
    expert.tiling = Tiling(static_cast<int>(expert.members.size()),
                           expert.mlp->gate->layout().panels(), static_cast<int>(wanted));
    expert.first_task = tasks;
    tasks += expert.tiling.tiles();
  }
  workers_.pool().run(tasks, [&](int task, int worker) {
    const ExpertTask& expert =
        *std::prev(std::ranges::upper_bound(experts_, task, {}, &ExpertTask::first_task));
    activate_tile(expert, expert.tiling.tile(task - expert.first_task), worker);
  });
}

void Experts::activate_tile(const ExpertTask& expert, const Tile& tile, int worker) const {
  const auto multiply = [&](const Matrix& weights, float* out) {
    const auto input = [&](int i) {
      return inputs_.for_weights(host(weights), expert.members[i].row);
    };
    workers_.multiply(worker, host(weights), 0, tile, input, out, tile.stride());
  };
  float* gate = workers_.scratch(worker);
  float* up = gate + kTileFloats;
  multiply(*expert.mlp->gate, gate);
  multiply(*expert.mlp->up, up);

  const int outputs = tile.outputs(expert.mlp->gate->layout());
  std::byte* hidden = expert.hidden + tile.first_input * expert.hidden_stride +
                      input_bytes(*expert.mlp->down, tile.first_output());
  for (int i = 0; i < tile.inputs; ++i, hidden += expert.hidden_stride) {
    float* values = gate + i * tile.stride();
    workers_.floats().silu_multiply(values, up + i * tile.stride(), outputs, expert.mlp->limit);
    if (takes_int8(*expert.mlp->down)) {
      workers_.integers().quantize(values, outputs, reinterpret_cast<QuantizedBlock*>(hidden));
    } else {
      std::memcpy(hidden, values, outputs * sizeof(float));
    }
  }
}

void Experts::combine(Tensor out) {
  if (experts_.empty()) {  // Other ranks hold all that were chosen.
    for (int row = 0; row < out.rows; ++row) std::fill_n(out.at(row), out.width, 0.0F);
    return;
  }
  const MatrixLayout& layout = experts_.front().mlp->down->layout();
  // A task starts a new stream of weights for each expert. So tasks are counted by one expert's
  // bytes, and are as wide as an expert with twice the mean number of rows allows.
  const int64_t members = &experts_.back().members.back() + 1 - members_.data();
  const auto usual_rows = static_cast<int>(
      std::clamp<int64_t>(2 * members / std::ssize(experts_), 2L * kFewInputs, kTileInputs));
  const Tiling columns(std::min(out.rows, usual_rows), layout.panels(),
                       tasks_for(out.rows, layout.bytes(), workers_.count()),
                       out.rows <= kFewInputs ? workers_.count() : 1);
  // Rows are shared out only if columns alone would leave threads idle for long, because each share
  // reads the weights again.
  int row_shares = 1;
  while (row_shares < ceil_div(out.rows, kFewInputs) &&
         !fills_waves(columns.tiles() * row_shares, workers_.count()))
    ++row_shares;

  workers_.pool().run(columns.tiles() * row_shares, [&](int task, int worker) {
    Tile tile = columns.tile(task / row_shares);
    const int most_inputs = std::min(kTileInputs, static_cast<int>(kTileFloats / tile.stride()));
    const Share rows(out.rows, row_shares, task % row_shares);
    for (int row = rows.begin; row < rows.begin + rows.size; ++row) {
      std::fill_n(out.at(row) + tile.first_output(), tile.outputs(layout), 0.0F);
    }
    for (const ExpertTask& expert : experts_) {
      const auto members_before = [&](int row) {
        return static_cast<int>(std::ranges::lower_bound(expert.members, row, {}, &Member::row) -
                                expert.members.begin());
      };
      const int end = members_before(rows.begin + rows.size);
      for (tile.first_input = members_before(rows.begin); tile.first_input < end;
           tile.first_input += tile.inputs) {
        tile.inputs = std::min(most_inputs, end - tile.first_input);
        combine_tile(expert, tile, out, worker);
      }
    }
  });
}

void Experts::combine_tile(const ExpertTask& expert, const Tile& tile, Tensor out,
                           int worker) const {
  const PackedMatrix& down = host(*expert.mlp->down);
  const auto input = [&](int i) { return expert.hidden + i * expert.hidden_stride; };
  float* terms = workers_.scratch(worker);
  workers_.multiply(worker, down, 0, tile, input, terms, tile.stride());

  const int outputs = tile.outputs(down.layout);
  for (const auto [row, weight] : expert.members.subspan(tile.first_input, tile.inputs)) {
    workers_.floats().add_scaled(terms, weight, outputs, false, out.at(row) + tile.first_output());
    terms += tile.stride();
  }
}

}  // namespace abyssal::cpu
