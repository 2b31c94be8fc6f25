#include "backend/cpu/cpu_backend.h"

#include <algorithm>

namespace abyssal::cpu {
namespace {

int64_t worker_floats(const Limits& limits) {
  return std::max(
      {Experts::worker_floats(), Attention::worker_floats(limits), Indexer::worker_floats(limits)});
}

}  // namespace

int64_t CpuBackend::scratch_bytes(const Limits& limits) const {
  return HostBackend::scratch_bytes(limits) + workers_.scratch_bytes(worker_floats(limits)) +
         Inputs::scratch_bytes(limits) + Experts::scratch_bytes(limits) +
         attention_.scratch_bytes(limits) + Indexer::scratch_bytes(limits) +
         StreamMixer::scratch_bytes(limits);
}

void CpuBackend::reserve(const Limits& limits) {
  HostBackend::reserve(limits);
  workers_.reserve(worker_floats(limits));
  inputs_.reserve(limits);
  experts_.reserve(limits);
  attention_.reserve(limits);
  indexer_.reserve(limits);
  mixer_.reserve(limits);
}

void CpuBackend::silu_multiply(Tensor gate, Tensor up, float limit) {
  pool().run_rows(gate.rows, gate.width, [&](int row) {
    workers_.floats().silu_multiply(gate.at(row), up.at(row), gate.width, limit);
  });
}

void CpuBackend::rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) {
  pool().run_rows(x.rows, x.heads * x.width, [&](int row) {
    for (int head = 0; head < x.heads; ++head) {
      workers_.floats().rms_norm(x.at(row, head), weight.data, x.width, epsilon, out.at(row, head));
    }
  });
}

void CpuBackend::add(Tensor x, float factor, Tensor sum) {
  pool().run_rows(sum.rows, sum.width, [&](int row) {
    workers_.floats().add_scaled(x.at(row), factor, sum.width, false, sum.at(row));
  });
}

void CpuBackend::multiply_tile(const PackedMatrix& matrix, int head, const Tile& tile, Tensor out,
                               int worker) const {
  const auto input = [&](int row) { return inputs_.for_weights(matrix, row, head); };
  float* results = workers_.scratch(worker);
  workers_.multiply(worker, matrix, head, tile, input, results, tile.stride());
  for (int i = 0; i < tile.inputs; ++i) {
    std::copy_n(results + i * tile.stride(), tile.outputs(matrix.layout),
                out.at(tile.first_input + i, head) + tile.first_output());
  }
}

void CpuBackend::linear(Tensor x, const Matrix& weight, Tensor out) {
  const PackedMatrix& matrix = host(weight);
  const Tiling tiling(x.rows, matrix.layout.panels_per_head(),
                      ceil_div(tasks_for(x.rows, matrix.layout.bytes(), pool().size()), x.heads),
                      ceil_div(pool().size(), x.heads));
  // A task that has a head to itself rounds that head's inputs too.
  const bool rounds = is_integer(matrix.layout.format);
  const bool by_head = tiling.tiles() == 1;
  inputs_.stage(workers_, x, rounds && !by_head);
  pool().run(x.heads * tiling.tiles(), [&](int task, int worker) {
    for (int row = 0; rounds && by_head && row < x.rows; ++row) inputs_.round(workers_, row, task);
    multiply_tile(matrix, task / tiling.tiles(), tiling.tile(task % tiling.tiles()), out, worker);
  });
}

void CpuBackend::linear_in_part(Tensor x, const Matrix& weight, std::span<const int32_t> panels,
                                Tensor out) {
  constexpr int kMostPanels = kTileOutputs / kPanelRows / 4;
  const PackedMatrix& matrix = host(weight);
  inputs_.stage(workers_, x, is_integer(matrix.layout.format));
  for (int row = 0; row < out.rows; ++row) std::fill_n(out.at(row), out.width, kLeftOut);
  const auto count = static_cast<int>(panels.size());
  const int tasks = std::min(count, kTasksPerThread * pool().size());
  pool().run(tasks * x.rows, [&](int task, int worker) {
    const Share share(count, tasks, task % tasks);
    for (int i = share.begin, end = i + share.size; i < end;) {
      Tile run{task / tasks, 1, panels[i], 0};
      for (; i < end && panels[i] == run.first_panel + run.panels && run.panels < kMostPanels; ++i)
        ++run.panels;
      multiply_tile(matrix, 0, run, out, worker);
    }
  });
}

void CpuBackend::attend(const KvCache& cache, SegmentRange range, const Queries& queries,
                        Tensor out) {
  attention_.attend({&host(cache), nullptr, queries, out}, segments(range));
}

void CpuBackend::attend_windowed(const KvCache& window, const KvCache* entries, SegmentRange range,
                                 const Queries& queries, Tensor out) {
  attention_.attend({entries != nullptr ? &host(*entries) : nullptr, &host(window), queries, out},
                    segments(range));
}

void CpuBackend::pool_inputs(std::span<const PooledInput> inputs, std::span<float> out) const {
  workers_.floats().pool_inputs(inputs.data(), static_cast<int>(inputs.size()),
                                static_cast<int>(out.size()), out.data());
}

void CpuBackend::weigh_streams(Tensor streams, const StreamWeights& weights, const StreamSpec& spec,
                               Tensor mix) {
  mixer_.weigh(streams, weights, spec, mix);
}

void CpuBackend::read_streams(Tensor streams, Tensor mix, Tensor out) {
  mixer_.read(streams, mix, out);
}

void CpuBackend::write_streams(Tensor branch, Tensor mix, Tensor streams) {
  mixer_.write(branch, mix, streams);
}

void CpuBackend::attend_expanded(const KvCache& cache, SegmentRange range, const Queries& queries,
                                 const Matrix& key_up, const Matrix& value_up, Tensor out) {
  for (const Segment& segment : segments(range)) {
    attention_.attend_expanded(host(cache), segment, queries, host(key_up), host(value_up), out);
  }
}

void CpuBackend::select_in_levels(const KvCache& cache, SegmentRange range, Tensor queries,
                                  Tensor head_weights, const Candidates& candidates,
                                  IndexTensor out) {
  indexer_.select(host_index(cache), segments(range), queries, head_weights, candidates, out);
}

void CpuBackend::score_keys(const KeyRun& run, Tensor queries, Tensor head_weights, Tensor out) {
  indexer_.score(run, queries, head_weights, out);
}

void CpuBackend::mlp(Tensor x, const Mlp& weights, Tensor out) {
  experts_.activate({x, {}, {}, &weights});
  experts_.combine(out);
}

void CpuBackend::begin_experts(const ExpertWork& work) {
  if (work.on_disk == nullptr) experts_.activate(work);
}

void CpuBackend::finish_experts(const ExpertWork& work, Tensor out) {
  work.on_disk == nullptr ? experts_.combine(out) : HostBackend::finish_experts(work, out);
}

}  // namespace abyssal::cpu
