#pragma once

#include <sys/types.h>

#include "abyssal/info.h"
#include "backend/expert_source.h"
#include "core/memory.h"
#include "weights/expert_cache.h"
#include "weights/expert_pools.h"
#include "weights/read_queue.h"

namespace abyssal {

// Routed experts that stay in their files, with the most useful of them in RAM.
class ExpertStore {
 public:
  // The pool serves only during the call.
  ExpertStore(const WeightPlan& plan, const ExpertPools& pools, const OpenWeight& open,
              ThreadPool& pool, int threads);
  ExpertStore(ExpertStore&&) = delete;
  ~ExpertStore();

  // Before the first pass, or whoever plans next would count on that memory too. `advance` is told
  // of each so many bytes.
  void take_memory(ThreadPool& pool, const std::function<void(int64_t)>& advance);

  ExpertSource* layer(int index) const;  // Null if its experts aren't streamed.

  // After every pass, however it ended. Leaves no read under way, and throws what made one fail.
  void end_pass();

  // Any thread may ask these two at any time.
  std::string failure() const { return failure_.reason(); }
  ExpertReads reads() const;

 private:
  class Layer;

  struct Slot {
    std::byte* data = nullptr;
    const Layer* layer = nullptr;
    int expert = 0;
    bool is_reading = false;
    bool is_guess = false;  // It was read on a guess for this turn of its layer.
    bool is_held = false;
    bool is_miss = false;  // Held, and read for that.
  };

  bool start_read(const Layer& layer, int expert, bool is_guess);
  void collect(bool waits);
  void release(int index);
  ReadQueue& queue() { return queue_->get(); }

  std::vector<std::unique_ptr<Layer>> layers_;  // In the cache's order.
  std::optional<ExpertCache> cache_;
  int64_t bytes_;
  Mapping memory_;
  std::vector<Slot> slots_;
  int reading_ = 0;  // Slots.
  int misses_held_ = 0;
  bool has_news_ = false;  // A read has ended since the last wait.
  std::vector<ReadQueue::Outcome> outcomes_;
  std::exception_ptr error_;  // Of this pass.
  ExpertReads reads_;

  ReadFailure failure_;
  mutable std::mutex mutex_;  // For the next.
  ExpertReads published_;

  std::optional<ForkSafeQueue> queue_;  // Last, since its threads use the rest.
};

}  // namespace abyssal
