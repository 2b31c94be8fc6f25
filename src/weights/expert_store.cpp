#include "weights/expert_store.h"

#include <utility>

#include "core/stopwatch.h"

namespace abyssal {

class ExpertStore::Layer final : public ExpertSource {
 public:
  struct Matrix {
    std::unique_ptr<WeightReader> reader;
    int64_t offset;  // In a slot.
    int64_t bytes;
  };

  Layer(ExpertStore& store, int number, int pool_slots)
      : number(number),
        place(static_cast<int>(store.layers_.size())),
        store_(store),
        // Enough to keep a disk busy, and too few for a prompt to flush the pool.
        most_ahead_(std::clamp(pool_slots / 8, 8, 32)),
        most_guesses_(std::min(most_ahead_, std::max(pool_slots / 4, 1))) {}

  void guess(std::span<const int> likely) override {
    if (has_failed()) return;
    store_.collect(false);
    for (const int expert : likely) {
      if (is_cached(expert)) cache().favour(cache().slot_of(place, expert));
    }
    int guesses = 0;
    for (const int expert : likely) {
      if (is_cached(expert)) continue;
      if (++guesses > most_guesses_ || !store_.start_read(*this, expert, true)) return;
    }
  }

  void want(std::span<const int> choices, int rows) override {
    store_.queue().judge_guesses([&](int index) {
      using enum ReadQueue::Verdict;
      const Slot& slot = store_.slots_[index];
      return slot.layer != this ? kOpen : choices[slot.expert] > 0 ? kRight : kWrong;
    });
    store_.collect(false);
    cache().count(place, choices, rows);
    for (int expert = 0; expert < std::ssize(choices); ++expert) {
      if (choices[expert] == 0 && is_cached(expert)) slot_of(expert).is_guess = false;
    }
  }

  bool hold(int expert) override {
    const bool was_cached = is_cached(expert);
    if (!was_cached &&
        (store_.misses_held_ >= most_ahead_ || !store_.start_read(*this, expert, false)))
      return false;
    cache().pin(cache().slot_of(place, expert));
    Slot& slot = slot_of(expert);
    const bool was_guessed = std::exchange(slot.is_guess, false);
    slot.is_held = true;
    slot.is_miss = !was_cached || was_guessed;
    store_.misses_held_ += slot.is_miss ? 1 : 0;
    (slot.is_miss ? store_.reads_.misses : store_.reads_.hits) += 1;
    const Matrix& last = matrices[3L * expert + 2];
    store_.reads_.missed_bytes += slot.is_miss ? last.offset + last.bytes : 0;
    store_.reads_.guessed += was_guessed ? 1 : 0;
    return true;
  }

  std::optional<Weights> find(int expert) override {
    if (is_cached(expert) && slot_of(expert).is_reading) store_.collect(false);
    if (has_failed() || slot_of(expert).is_reading) return {};
    const std::byte* data = slot_of(expert).data;
    const Matrix* own = &matrices[3L * expert];
    return Weights{data + own[0].offset, data + own[1].offset, data + own[2].offset};
  }

  void release(int expert) override { store_.release(cache().slot_of(place, expert)); }

  void wait() override {
    if (!store_.has_news_)
      store_.reads_.seconds_waited += seconds_taken([&] { store_.collect(true); });
    store_.has_news_ = false;
  }

  bool has_failed() const override { return store_.error_ != nullptr; }

  const int number;              // In the model.
  const int place;               // In the cache.
  std::vector<Matrix> matrices;  // Three for each expert.

 private:
  ExpertCache& cache() const { return *store_.cache_; }
  bool is_cached(int expert) const { return cache().slot_of(place, expert) != ExpertCache::kNone; }
  Slot& slot_of(int expert) const { return store_.slots_[cache().slot_of(place, expert)]; }

  ExpertStore& store_;
  int most_ahead_;  // Misses that are being read, or wait to run.
  int most_guesses_;
};

ExpertStore::ExpertStore(const WeightPlan& plan, const ExpertPools& pools, const OpenWeight& open,
                         ThreadPool& pool, int threads)
    : bytes_(pools.bytes()), memory_(bytes_, Mapping::Pages::kHuge) {
  std::vector<int> pool_slots;
  for (std::byte* next = memory_.data(); const ExpertPools::Pool& each : pools.pools) {
    pool_slots.push_back(each.slots);
    for (int i = 0; i < each.slots; ++i, next += each.slot_bytes) slots_.push_back({next});
  }

  // The plan has them by layer and expert, each as gate, up and down.
  std::vector<int> pool_of_layer;
  int64_t offset = 0;
  for (const PlannedWeight& weight : plan.weights) {
    if (weight.residence != Residence::kStreamed) continue;
    if (const int number = weight.spec.layer; layers_.empty() || layers_.back()->number != number) {
      pool_of_layer.push_back(pools.pool_of_layer.at(number));
      layers_.push_back(std::make_unique<Layer>(*this, number, pool_slots[pool_of_layer.back()]));
    }
    std::vector<Layer::Matrix>& matrices = layers_.back()->matrices;
    if (matrices.size() % 3 == 0) offset = 0;
    matrices.push_back({open(weight, pool), offset, weight.bytes()});
    offset += weight.bytes();
  }
  cache_.emplace(pools.experts_in_layer, std::move(pool_of_layer), pool_slots);
  queue_.emplace(static_cast<int>(slots_.size()), direct_readers(threads));
}

void ExpertStore::take_memory(ThreadPool& pool, const std::function<void(int64_t)>& advance) {
  constexpr int64_t kRun = 16 << 20;
  for (int64_t first = 0; first < bytes_; first += pool.size() * kRun) {
    const int64_t end = std::min(first + pool.size() * kRun, bytes_);
    pool.run(pool.size(), [&](int run, int) {
      for (int64_t at = first + run * kRun; at < std::min(first + (run + 1) * kRun, end);
           at += 4096)
        memory_.data()[at] = std::byte{0};
    });
    advance(end - first);
  }
}

ExpertStore::~ExpertStore() = default;

ExpertSource* ExpertStore::layer(int index) const {
  for (const std::unique_ptr<Layer>& layer : layers_) {
    if (layer->number == index) return layer.get();
  }
  return nullptr;
}

bool ExpertStore::start_read(const Layer& layer, int expert, bool is_guess) {
  const int index = cache_->claim(layer.place, expert);
  if (index == ExpertCache::kNone) return false;
  Slot& slot = slots_[index];
  slot = {.data = slot.data,
          .layer = &layer,
          .expert = expert,
          .is_reading = true,
          .is_guess = is_guess};
  std::array<ReadQueue::Target, 3> targets{};
  for (int i = 0; i < 3; ++i) {
    const Layer::Matrix& matrix = layer.matrices[3L * expert + i];
    targets[i] = {matrix.reader.get(), slot.data + matrix.offset};
  }
  queue().add(index, targets, is_guess);
  ++reading_;
  return true;
}

// A guess that has failed is no error. If it was right, the expert is read again.
void ExpertStore::collect(bool waits) {
  if (reading_ == 0) return;
  queue().collect(outcomes_, waits);
  for (const auto& [index, is_whole, error] : outcomes_) {
    Slot& slot = slots_[index];
    --reading_;
    has_news_ = true;
    slot.is_reading = false;
    if (!is_whole) {
      if (slot.is_held && !error_) error_ = error;
      slot = {slot.data};
      cache_->vacate(index);
    } else if (!slot.is_held) {
      cache_->release(index);
      if (slot.is_guess) cache_->favour(index);
    }
  }
}

void ExpertStore::release(int index) {
  Slot& slot = slots_[index];
  misses_held_ -= slot.is_miss ? 1 : 0;
  slot.is_held = slot.is_miss = false;
  cache_->release(index);
}

void ExpertStore::end_pass() {
  const std::exception_ptr error = error_;
  queue().drop_all();
  while (reading_ > 0) collect(true);
  for (int index = 0; index < std::ssize(slots_); ++index) {
    if (slots_[index].is_held || std::exchange(slots_[index].is_guess, false)) release(index);
  }
  misses_held_ = 0;
  error_ = nullptr;
  reads_.bytes += queue().take_bytes_read();

  const std::lock_guard lock(mutex_);
  published_ = reads_;
  failure_.rethrow(error);
}

ExpertReads ExpertStore::reads() const {
  const std::lock_guard lock(mutex_);
  return published_;
}

}  // namespace abyssal
