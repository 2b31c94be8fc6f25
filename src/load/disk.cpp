#include "load/disk.h"

#include <cmath>

#include "core/random.h"
#include "core/stopwatch.h"
#include "core/system.h"
#include "weights/weight_reader.h"

namespace abyssal {

// As misses are read: directly, in pieces from all over the file, and several at once.
double measure_disk(const File& file, int threads) {
  constexpr int kRounds = 3;  // The first warms up, and noise only ever slows one down.
  constexpr int kReads = 32;
  const int64_t bytes = std::min(kDirectReadBytes, file.size());
  ThreadPool pool(direct_readers(threads));
  std::vector<ReadBuffer> buffers;
  buffers.reserve(pool.size());
  for (int i = 0; i < pool.size(); ++i) buffers.emplace_back(ReadBuffer::Way::kDirect);
  const auto read = [&](int index, int worker) {
    buffers[worker].clear();
    const uint64_t offset = random_bits(0, index) % (file.size() - bytes + 1);
    buffers[worker].read(file, static_cast<int64_t>(offset), bytes);
  };
  double least = INFINITY;
  for (int first = 0; first < kRounds * kReads; first += kReads) {
    const auto round = [&](int index, int worker) { read(first + index, worker); };
    least = std::min(least, seconds_taken([&] { pool.run(kReads, round); }));
  }
  return static_cast<double>(kReads * bytes) / least;
}

// The page cache would hold up a fast disk, and take cores from repacking. But it keeps up with a
// slow one, and spares it the next load if there is room for a second copy.
ReadBuffer::Way choose_way(const LoadPlan& plan, const ModelFiles& files, int threads) {
  using enum ReadBuffer::Way;
  constexpr int64_t kSmallModel = 1 << 30;
  constexpr double kFastDisk = 1e9;
  const int64_t bytes = plan.weights.bytes - plan.memory.disk_tables;
  if (bytes < kSmallModel || files.is_shape()) return kCached;
  const std::optional<std::filesystem::path> path = files.sample_file();
  if (!path) return kCached;
  const File file(*path);
  if (file.is_mostly_cached()) return kCached;
  const bool has_room = 2 * bytes < available_memory();
  return has_room && measure_disk(file, threads) < kFastDisk ? kCached : kDirect;
}

}  // namespace abyssal
