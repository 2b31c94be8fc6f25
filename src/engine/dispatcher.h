#pragma once

#include "model/decoder.h"
#include "parallel/job.h"

namespace abyssal {

// Runs passes over the model. With several ranks, rank 0 first sends each batch to the others, who
// repeat what it does and so need neither a scheduler nor a sampler.
class Dispatcher {
 public:
  enum class Task : uint8_t { kModel, kDraft, kDraftCaches, kFillCache };

  // `job` may be null.
  Dispatcher(Decoder& decoder, Communicator& communicator, Job* job)
      : decoder_(decoder), communicator_(communicator), job_(job) {}

  // The reader is given indices into the batch's output rows; for kDraft, into all its rows.
  // `state_rows` is for the draft layer.
  void run(Task task, const Batch& batch, const LogitsReader& reader = {},
           const std::vector<int32_t>& state_rows = {});

  // For the other ranks. Returns when rank 0 calls dismiss().
  void follow();
  void dismiss();

 private:
  void carry_out(Task task, const Batch& batch, const LogitsReader& reader,
                 const std::vector<int32_t>& state_rows);

  Decoder& decoder_;
  Communicator& communicator_;
  Job* job_;
  std::vector<int32_t> message_;
};

// If `work` throws, this rank has fallen out of step, and so the job fails.
template <typename Work>
auto in_step(Job* job, const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    if (job != nullptr) job->abandon(error.what());
    throw;
  }
}

}  // namespace abyssal
