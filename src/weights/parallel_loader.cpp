#include "weights/parallel_loader.h"

#include <atomic>

namespace abyssal {
namespace {

// A read from the page cache should still be in the core's own cache when it is packed.
constexpr int64_t kCachedReadBytes = 256 << 10;
// Threads that touch a fresh huge page together all clear one. So each takes a run of several.
constexpr int64_t kTaskBytes = 8 << 20;

}  // namespace

ParallelLoader::ParallelLoader(OpenWeight open, int threads, ReadBuffer::Way way)
    : open_(std::move(open)),
      read_bytes_(way == ReadBuffer::Way::kDirect ? kDirectReadBytes : kCachedReadBytes),
      pool_(way == ReadBuffer::Way::kDirect ? direct_readers(threads) : threads) {
  for (int worker = 0; worker < pool_.size(); ++worker) scratch_.emplace_back(way);
}

void ParallelLoader::load(std::span<const Job> jobs, const Advance& advance) {
  struct Task {
    size_t job;
    Range units;
  };
  int64_t total = 0;
  for (const Job& job : jobs) total += job.weight->bytes();
  const int64_t task_bytes = std::clamp<int64_t>(total / (4L * pool_.size()), 1, kTaskBytes);

  std::vector<std::unique_ptr<WeightReader>> readers;
  std::vector<Task> tasks;
  for (const Job& job : jobs) {
    const WeightReader& reader = *readers.emplace_back(open_(*job.weight, pool_));
    for (int first = 0, step = reader.units_in(task_bytes); first < reader.units(); first += step)
      tasks.push_back({readers.size() - 1, {first, std::min(step, reader.units() - first)}});
  }

  std::atomic<int64_t> untold = 0;
  pool_.run(static_cast<int>(tasks.size()), [&](int index, int worker) {
    const auto [job, units] = tasks[index];
    const WeightReader& reader = *readers[job];
    const int step = reader.units_in(read_bytes_);
    for (int first = units.first; first < units.end(); first += step)
      reader.read({first, std::min(step, units.end() - first)}, scratch_[worker], jobs[job].out);
    const auto bytes_before = [&, job = job](int unit) {
      return jobs[job].weight->bytes() * unit / reader.units();
    };
    untold += bytes_before(units.end()) - bytes_before(units.first);
    if (worker == 0 && advance) advance(untold.exchange(0));
  });
  if (advance && untold > 0) advance(untold);
}

}  // namespace abyssal
