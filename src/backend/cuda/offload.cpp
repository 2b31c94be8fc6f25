#include "backend/cuda/offload.h"

#include <algorithm>
#include <cmath>

#include "backend/cuda/kernels/routing.h"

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

}  // namespace

void OffloadedExperts::reserve(const Limits& limits) {
  host_->reserve(limits);
  const int64_t rows = std::max(limits.rows, limits.streamed_rows);
  for (Memory* memory : {&x_, &out_})
    *memory = allocate_pinned(main_.device(), rows * limits.stream_width * 4);
  for (Memory* memory : {&experts_, &weights_})
    *memory = allocate_pinned(main_.device(), rows * limits.experts_per_token * 4);
}

void OffloadedExperts::begin_experts(const ExpertWork& work) {
  ExpertWork in_ram = work;
  in_ram.x = twin_in(x_, work.x);
  in_ram.routing = {twin_in(experts_, work.routing.experts),
                    twin_in(weights_, work.routing.weights)};
  const auto place = callbacks_.try_emplace({work.routed.data(), work.x.rows},
                                            HostCallback{*host_, in_ram, twin_in(out_, work.x)});
  side_.follow(main_);
  copy(side_, work.x, in_ram.x);
  copy(side_, work.routing.experts, in_ram.routing.experts);
  copy(side_, work.routing.weights, in_ram.routing.weights);
  side_.call(HostCallback::run, &place.first->second);
}

void OffloadedExperts::finish_experts(const ExpertWork& /*work*/, Tensor out) {
  main_.follow(side_);
  copy(main_, twin_in(out_, out), out);
}

void OffloadedExperts::HostCallback::run(void* erased) {
  const auto& [host, all, out] = *static_cast<const HostCallback*>(erased);
  int live = 0;
  while (live < out.rows && *all.routing.experts.at(live) != kNoExpert) ++live;
  std::fill(out.at(live), out.at(out.rows), 0.0F);
  const ExpertWork work = all.slice_rows(0, live);
  try {
    host.begin_experts(work);
    host.finish_experts(work, out.first_rows(live));
  } catch (...) {  // Nothing may be thrown into the driver. This fails the requests instead.
    std::fill(out.at(0), out.at(live), NAN);
  }
}

}  // namespace abyssal::cuda
