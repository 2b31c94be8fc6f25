#include "backend/host/expert_stream.h"

#include <algorithm>
#include <cmath>

#include "backend/host/host_matrix.h"

namespace abyssal {
namespace {

void fill_rows(Tensor x, float value) {
  for (int row = 0; row < x.rows; ++row) std::fill_n(x.at(row), x.width, value);
}

int64_t round_bytes(const Limits& limits) {
  return int64_t{limits.rows} * limits.stream_width * int64_t{sizeof(float)};
}

}  // namespace

int64_t ExpertStream::scratch_bytes(const Limits& limits) {
  if (limits.streamed_rows == 0) return 0;
  return 2 * round_bytes(limits) + 8L * limits.streamed_rows * limits.experts_per_token;
}

void ExpertStream::reserve(const Limits& limits) {
  if (limits.streamed_rows == 0) return;
  round_rows_ = limits.rows;
  const auto blank = [] { return std::make_unique<HostMatrix>(PackedMatrix()); };
  while (std::ssize(in_ram_) < limits.experts) in_ram_.push_back({blank(), blank(), blank()});
  member_rows_.resize(int64_t{limits.streamed_rows} * limits.experts_per_token);
  member_weights_.resize(member_rows_.size());
  inputs_ = Mapping(round_bytes(limits));
  terms_ = Mapping(round_bytes(limits));
  input_rows_.resize(round_rows_);
  input_experts_.resize(round_rows_);
  input_weights_.resize(round_rows_);
}

// A prompt will need nearly all experts, and the first of them first.
void ExpertStream::guess(const ExpertWork& work) {
  likelihoods_.assign(work.routed.size(), 0);
  work.for_each_choice([&](int expert, int, float weight) { likelihoods_[expert] += weight; });
  guesses_.clear();
  for (int expert = 0; expert < std::ssize(likelihoods_); ++expert) {
    if (likelihoods_[expert] > 0) guesses_.push_back(expert);
  }
  if (work.x.rows <= kMaxDecodeRows)
    std::ranges::sort(guesses_, std::greater(), [&](int expert) { return likelihoods_[expert]; });
  work.on_disk->guess(guesses_);
}

void ExpertStream::run(const ExpertWork& work, Tensor out) {
  ExpertSource& source = *work.on_disk;
  if (source.has_failed()) return fill_rows(out, NAN);
  make_tasks(work);
  source.want(choices_, work.x.rows);
  held_ = 0;
  hold_more(source);
  if (run_from_ram(work, out)) return;

  start_sums(work, out);
  for (std::span left(tasks_); !left.empty();) {
    size_t count = 0;
    for (int rows = 0; count < left.size() && rows + left[count].members <= round_rows_;)
      rows += left[count++].members;
    make_terms(work, left.first(count));
    if (source.has_failed()) return fill_rows(out, NAN);
    add_terms(left.first(count), out);
    left = left.subspan(count);
  }
}

void ExpertStream::make_tasks(const ExpertWork& work) {
  choices_.assign(work.routed.size(), 0);
  work.for_each_choice([&](int expert, int, float) { ++choices_[expert]; });
  cursors_.clear();
  tasks_.clear();
  for (int expert = 0, first = 0; const int count : choices_) {
    cursors_.push_back(first);
    for (int done = 0; done < count; done += round_rows_) {
      tasks_.push_back(
          {expert, first + done, std::min(round_rows_, count - done), done + round_rows_ >= count});
    }
    first += count;
    ++expert;
  }
  work.for_each_choice([&](int expert, int row, float weight) {
    member_rows_[cursors_[expert]] = row;
    member_weights_[cursors_[expert]++] = weight;
  });
}

// In order, so that the task that is needed first never lacks room because of later ones.
void ExpertStream::hold_more(ExpertSource& source) {
  for (; held_ < tasks_.size(); ++held_) {
    const bool is_held = held_ > 0 && !tasks_[held_ - 1].is_last;
    if (!is_held && !source.hold(tasks_[held_].expert)) return;
  }
}

bool ExpertStream::is_ready(const ExpertWork& work, const Task& task) {
  if (&task >= tasks_.data() + held_) return false;
  const std::optional<ExpertSource::Weights> weights = work.on_disk->find(task.expert);
  if (!weights) return false;
  const Mlp& shape = work.routed[task.expert];
  Mlp& mlp = in_ram_[task.expert];
  for (int i = 0; const auto matrix : {&Mlp::gate, &Mlp::up, &Mlp::down})
    static_cast<HostMatrix&>(*(mlp.*matrix)) =
        HostMatrix({(shape.*matrix)->layout(), (*weights)[i++]});
  mlp.limit = shape.limit;
  return true;
}

// With no miss, a step costs what it does in a model that fits.
bool ExpertStream::run_from_ram(const ExpertWork& work, Tensor out) {
  if (work.x.rows > round_rows_ ||
      !std::ranges::all_of(tasks_, [&](const Task& task) { return is_ready(work, task); }))
    return false;
  ExpertWork resident = work;
  resident.routed = std::span(in_ram_).first(work.routed.size());
  resident.on_disk = nullptr;
  ops_.begin_experts(resident);
  ops_.finish_experts(resident, out);
  for (const Task& task : tasks_) {
    if (task.is_last) work.on_disk->release(task.expert);
  }
  return true;
}

void ExpertStream::start_sums(const ExpertWork& work, Tensor out) {
  if (work.shared == nullptr) return fill_rows(out, 0);
  for (int first = 0; first < out.rows; first += round_rows_) {
    const int rows = std::min(round_rows_, out.rows - first);
    ops_.mlp(work.x.slice_rows(first, rows), *work.shared, out.slice_rows(first, rows));
  }
}

// Runs whatever has arrived, until all have.
void ExpertStream::make_terms(const ExpertWork& work, std::span<Task> round) {
  ExpertSource& source = *work.on_disk;
  const int width = work.x.width;
  const Task& last = round.back();
  const int total = last.first_member + last.members - round[0].first_member;
  for (int done = 0; done < total && !source.has_failed(); hold_more(source)) {
    int rows = 0;
    for (Task& task : round) {
      if (task.first_term >= 0 || !is_ready(work, task)) continue;
      task.first_term = done + rows;
      std::copy_n(&member_rows_[task.first_member], task.members, &input_rows_[rows]);
      std::copy_n(&member_weights_[task.first_member], task.members, &input_weights_[rows]);
      std::fill_n(&input_experts_[rows], task.members, task.expert);
      rows += task.members;
    }
    if (rows == 0) {
      source.wait();
      continue;
    }
    const ExpertWork apart{Tensor::contiguous(inputs_.as<float>(), rows, width),
                           {IndexTensor::contiguous(input_experts_.data(), rows, 1),
                            Tensor::contiguous(input_weights_.data(), rows, 1)},
                           in_ram_};
    ops_.gather_rows(work.x, IndexTensor::contiguous(input_rows_.data(), rows, 1), apart.x);
    ops_.begin_experts(apart);
    ops_.finish_experts(
        apart, Tensor::contiguous(terms_.as<float>() + int64_t{done} * width, rows, width));
    for (const Task& task : round) {
      if (task.first_term >= done && task.is_last) source.release(task.expert);
    }
    done += rows;
  }
}

void ExpertStream::add_terms(std::span<const Task> round, Tensor out) const {
  constexpr int kLeastColumns = 256;
  const int step = std::max(round_up(ceil_div(out.width, pool_.size()), 16), kLeastColumns);
  pool_.run(ceil_div(out.width, step), [&](int share, int) {
    const int first = share * step;
    const int count = std::min(step, out.width - first);
    for (const Task& task : round) {
      const float* term = terms_.as<float>() + int64_t{task.first_term} * out.width + first;
      for (int i = 0; i < task.members; ++i, term += out.width) {
        float* sums = out.at(member_rows_[task.first_member + i]) + first;
        std::transform(sums, sums + count, term, sums, std::plus());
      }
    }
  });
}

}  // namespace abyssal
