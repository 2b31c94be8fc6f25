#include "backend/cuda/offload/streamer.h"

#include <algorithm>

#include "backend/cuda/kernels/rows.h"

namespace abyssal::cuda {

Streamer::Streamer(Link& link, Uploader& uploader, const Limits& limits, int64_t buffer_bytes)
    : link_(link), uploader_(uploader), round_rows_(limits.rows), buffer_bytes_(buffer_bytes) {
  const Card& device = link.stream().device();
  buffers_ = allocate_on(device, 2 * buffer_bytes);
  device_members_ =
      allocate_on(device, int64_t{sizeof(Member)} * limits.batch_rows() * limits.experts_per_token);
  directory_ = allocate_on(device, int64_t{sizeof(std::byte*)} * kMlpMatrices * limits.experts);
}

std::byte* Streamer::place_of(const OffloadedLayer& layer, int turn) const {
  const int size = wave_size(layer);
  return buffers_.get() + turn / size % 2 * buffer_bytes_ + turn % size * layer.expert_bytes;
}

void Streamer::plan(const OffloadedLayer& layer, const ExpertWork& in_ram,
                    std::span<const int> experts) {
  experts_.assign(experts.begin(), experts.end());
  std::vector<std::vector<Member>> by_turn(experts.size());
  std::vector<int> turns(layer.experts.size(), -1);
  for (int turn = 0; const int expert : experts) turns[expert] = turn++;
  in_ram.for_each_choice([&](int expert, int row, float weight) {
    if (const int turn = turns[expert]; turn >= 0) by_turn[turn].push_back({row, turn, weight});
  });

  members_.clear();
  rounds_.clear();
  for (int turn = 0; turn < std::ssize(experts); ++turn) {
    bool starts_wave = turn % wave_size(layer) == 0;
    for (const Member& member : by_turn[turn]) {
      if (std::exchange(starts_wave, false) || rounds_.back().members == round_rows_)
        rounds_.push_back({static_cast<int>(members_.size()), 0, turn, 0});
      members_.push_back(member);
      rounds_.back().members += 1;
      rounds_.back().turns = turn + 1 - rounds_.back().first_turn;
    }
  }
  for (const Round& round : rounds_)
    std::ranges::stable_sort(std::span(members_).subspan(round.first_member, round.members), {},
                             &Member::row);

  // Now, since later they would queue behind the experts.
  std::vector<std::array<const std::byte*, kMlpMatrices>> entries(experts.size());
  for (int turn = 0; auto& own : entries) own = layer.entries_at(place_of(layer, turn++));
  uploader_.upload(std::as_bytes(std::span(entries)), directory_.get());
  uploader_.upload(std::as_bytes(std::span(members_)), device_members_.get());
}

void Streamer::run(Workbench bench, const OffloadedLayer& layer, Tensor x, Tensor out) {
  const auto turns = static_cast<int>(experts_.size());
  const int size = wave_size(layer);
  auto round = rounds_.begin();
  for (int first = 0; first < turns; first += size) {
    const int end = std::min(first + size, turns);
    Mark& read = read_[first / size % 2];
    link_.stream().follow(read);
    for (int turn = first; turn < end; ++turn)
      layer.send(link_, experts_[turn], place_of(layer, turn));
    bench.stream.follow(link_.stream().mark());
    for (; round != rounds_.end() && round->first_turn < end; ++round)
      run_round(bench, layer, *round, x, out);
    read = bench.stream.mark();
  }
}

void Streamer::run_round(Workbench bench, const OffloadedLayer& layer, const Round& round, Tensor x,
                         Tensor out) const {
  Member* members = reinterpret_cast<Member*>(device_members_.get()) + round.first_member;
  const auto column = [&]<typename T>(T* first) {
    return View<T>{first, round.members, 1, 1, sizeof(Member) / sizeof(T)};
  };
  const auto take_rows = [&] {
    return Tensor::contiguous(bench.scratch.take<float>(int64_t{round.members} * x.width),
                              round.members, x.width);
  };
  const ExpertWork apart{.x = take_rows(),
                         .routing = {column(&members->turn), column(&members->weight)},
                         .routed = {},
                         .first_expert = round.first_turn};
  const Tensor terms = take_rows();
  DeviceExperts experts = layer.device;
  experts.directory =
      reinterpret_cast<Directory>(directory_.get()) + int64_t{kMlpMatrices} * round.first_turn;
  experts.count = round.turns;

  gather_rows(bench.stream, x, column(&members->row), apart.x);
  ActivatedExperts(bench, experts, apart).finish(apart, terms);
  add_to_rows(bench.stream, terms, column(&members->row), out);
}

}  // namespace abyssal::cuda
