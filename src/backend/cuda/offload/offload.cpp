#include "backend/cuda/offload/offload.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/offload/timing.h"

namespace abyssal::cuda {
namespace {

template <typename T>
View<T> twin_in(const Memory& memory, View<T> tensor) {
  return View<T>::contiguous(reinterpret_cast<T*>(memory.get()), tensor.rows, tensor.width);
}

template <typename T>
void copy(const Stream& stream, View<T> from, View<T> to) {
  stream.copy(to.data, from.data, int64_t{from.rows} * from.width * sizeof(T));
}

std::vector<int> rows_by_expert(const ExpertWork& in_ram) {
  std::vector<int> rows(in_ram.routed.size());
  in_ram.for_each_choice([&](int expert, int, float) { ++rows[expert]; });
  return rows;
}

}  // namespace

Offload::Offload(const Stream& main, Uploader& uploader, std::unique_ptr<Backend> host,
                 const OffloadPlan& plan)
    : main_(main), uploader_(uploader), side_(main.device()), host_(std::move(host)), plan_(plan) {
  if (plan.hot_bytes > 0 || plan.buffer_bytes > 0) link_.emplace(main.device());
}

void Offload::reserve(const Limits& limits) {
  limits_ = limits;
  host_->reserve(limits);
  const int64_t rows = limits.batch_rows();
  for (Memory* memory : {&x_, &out_})
    *memory = allocate_pinned(main_.device(), rows * limits.stream_width * 4);
  for (Memory* memory : {&experts_, &weights_})
    *memory = allocate_pinned(main_.device(), rows * limits.experts_per_token * 4);
  if (plan_.buffer_bytes > 0) streamer_.emplace(*link_, uploader_, limits, plan_.buffer_bytes);
}

std::unique_ptr<Buffer> Offload::list(std::span<const Mlp> experts, const MlpWeights& like) {
  auto layer = std::make_unique<OffloadedLayer>();
  layer->experts = experts;
  layer->device = {like, experts[0].limit, nullptr, static_cast<int>(experts.size())};
  if (host(*experts[0].gate).data != nullptr && have_one_layout(experts))
    layer->expert_bytes = layer->bytes_of(0) + layer->bytes_of(1) + layer->bytes_of(2);
  if (!layers_.empty()) layer->first = layers_.back()->first + layers_.back()->device.count;
  layers_.push_back(layer.get());
  return layer;
}

void Offload::finish_loading(const Workbench& bench) {
  if (plan_.hot_bytes > 0) hot_.emplace(main_, uploader_, *link_, layers_, plan_.hot_bytes);
  if (streamer_) prepare_streaming(bench);  // Last, since pinning may take what memory is left.
}

// Layers of one kind share their rates.
void Offload::prepare_streaming(const Workbench& bench) {
  std::vector<const OffloadedLayer*> timed;
  for (OffloadedLayer* layer : layers_) {
    if (layer->expert_bytes == 0) continue;
    layer->pin = link_->pin(layer->all_in_ram());
    shares_.pinned_bytes += layer->pin ? layer->expert_bytes * layer->device.count : 0;
    const auto alike = std::ranges::find_if(timed, [&](const OffloadedLayer* other) {
      return have_layouts_of(other->device.like, layer->device.like) && !other->pin == !layer->pin;
    });
    if (alike != timed.end()) {
      layer->rates = (*alike)->rates;
    } else if (!plan_.stream_rows) {
      layer->rates = time_experts(*host_, *link_, *streamer_, bench, limits_, *layer);
      timed.push_back(layer);
      shares_.link_bytes_per_second = static_cast<double>(layer->expert_bytes) / layer->rates.copy;
    }
    layer->stream_rows = plan_.stream_rows ? *plan_.stream_rows : layer->rates.least_rows();
  }
}

// The driver's thread is then done with all that changes here.
void Offload::start_step(int rows) {
  main_.sleep_until_done();
  passing_.clear();
  const int64_t swapped = hot_ ? hot_->start_step(rows) : 0;
  const std::lock_guard lock(mutex_);
  shares_.swapped_bytes += swapped;
}

ExpertShares Offload::shares() const {
  const std::lock_guard lock(mutex_);
  return shares_;
}

ExpertWork Offload::in_ram(ExpertWork work) const {
  work.x = twin_in(x_, work.x);
  work.routing = {twin_in(experts_, work.routing.experts), twin_in(weights_, work.routing.weights)};
  work.shared = nullptr;
  return work;
}

void Offload::run(const Workbench& bench, const ExpertWork& work, bool is_padded, Tensor out) {
  const OffloadedLayer& layer = layer_of(work);
  const Task fresh{*this, in_ram(work)};
  Task& task = is_padded ? replayed_.try_emplace({work.directory, out.rows}, fresh).first->second
                         : passing_.emplace_back(fresh);
  side_.follow(main_);
  copy(side_, work.routing.experts, task.in_ram.routing.experts);
  copy(side_, work.routing.weights, task.in_ram.routing.weights);
  const bool splits = !is_padded && may_stream(work);
  const Mark routed = splits ? side_.mark() : Mark();
  copy(side_, work.x, task.in_ram.x);
  if (splits) {
    routed.wait();
    task.streamed = choose(task.in_ram);
    streamer_->plan(layer, task.in_ram, task.streamed);
  }
  side_.call(Task::run, &task);

  try {
    run_hot_and_shared(bench, work, out);
    if (splits) streamer_->run(bench, layer, work.x, out);
  } catch (...) {  // Whoever waits for the CPU's turn waits on the main stream.
    main_.follow(side_);
    throw;
  }
  main_.follow(side_);
  add(main_, twin_in(out_, out), 1, out);  // Unlike a copy, this queues behind no expert.
}

std::vector<int> Offload::choose(const ExpertWork& in_ram) const {
  const OffloadedLayer& layer = layer_of(in_ram);
  std::vector<int> rows = rows_by_expert(in_ram);
  for (int expert = 0; expert < std::ssize(rows); ++expert) {
    if (is_hot(layer, expert)) rows[expert] = 0;
  }
  return plan_.stream_rows ? choose_streamed(rows, layer.stream_rows)
                           : choose_streamed(rows, layer.rates);
}

void Offload::run_hot_and_shared(const Workbench& bench, const ExpertWork& work, Tensor out) const {
  const OffloadedLayer& layer = layer_of(work);
  for (int first = 0; first < out.rows; first += limits_.rows) {
    const ExpertWork chunk = work.slice_rows(first, std::min(limits_.rows, out.rows - first));
    const Tensor sums = out.slice_rows(first, chunk.x.rows);
    if (layer.device.directory != nullptr) {
      ActivatedExperts(bench, layer.device, chunk).finish(chunk, sums);
    } else if (work.shared != nullptr) {
      run_mlp(bench, chunk.x, *work.shared, sums);
    } else {
      fill(main_, 0, sums);
    }
  }
}

void Offload::Task::run(void* erased) {
  const auto& [offload, all, streamed] = *static_cast<const Task*>(erased);
  const Tensor out = twin_in(offload.out_, all.x);
  int live = 0;  // Padding has no choices. Once the device's are struck out, other rows may not.
  while (live < out.rows && *all.routing.experts.at(live) != kNoExpert) ++live;
  std::fill(out.at(live), out.at(out.rows), 0.0F);
  const ExpertWork work = all.slice_rows(0, live);
  try {
    offload.leave_to_device(work, streamed);
    offload.host_->begin_experts(work);
    offload.host_->finish_experts(work, out.first_rows(live));
  } catch (...) {  // Nothing may be thrown into the driver. This fails the requests instead.
    std::fill(out.at(0), out.at(live), NAN);
  }
}

// Counts the choices, and strikes out those that are not the CPU's.
void Offload::leave_to_device(const ExpertWork& in_ram, std::span<const int> streamed) {
  const OffloadedLayer& layer = layer_of(in_ram);
  std::vector<int> rows = rows_by_expert(in_ram);
  if (hot_) hot_->count(layer, rows, in_ram.x.rows);

  const std::lock_guard lock(mutex_);
  for (const int expert : streamed) shares_.streamed_choices += std::exchange(rows[expert], 0);
  shares_.streamed_bytes += std::ssize(streamed) * layer.expert_bytes;
  for (int expert = 0; expert < std::ssize(rows); ++expert) {
    if (is_hot(layer, expert)) shares_.hot_choices += std::exchange(rows[expert], 0);
    shares_.cpu_choices += rows[expert];
  }
  const IndexTensor& chosen = in_ram.routing.experts;
  for (int32_t& choice : std::span(chosen.data, chosen.at(chosen.rows))) {
    if (const int expert = in_ram.index_of(choice); expert >= 0 && rows[expert] == 0)
      choice = kNoExpert;
  }
}

}  // namespace abyssal::cuda
