#pragma once

#include <vector>

#include "core/thread_pool.h"
#include "engine/model_runner.h"
#include "tools/work.h"

namespace abyssal {

// Times each operation of some passes, and counts the least that it had to read and to multiply.
class Profiler {
 public:
  struct Call {
    Work work;
    double seconds = 0;
    double seconds_before = 0;  // Since the last call.
    ThreadPool::Regions regions = {};
  };

  // If there is a pool, it runs its tasks one by one meanwhile, and they are timed too.
  explicit Profiler(ModelRunner& runner, ThreadPool* pool = nullptr);
  ~Profiler();

  void run(const Batch& batch, const LogitsReader& reader);  // As the runner's.
  std::vector<Call> take_calls();

 private:
  class Timed;

  ModelRunner& runner_;
  std::unique_ptr<Timed> timed_;
};

}  // namespace abyssal
