#pragma once

#include "model/decoder.h"
#include "parallel/process_group.h"

namespace abyssal {

// Runs passes over the model. With several ranks, rank 0 first sends each batch to the others, who
// repeat what it does and so need neither a scheduler nor a sampler.
class Dispatcher {
 public:
  // `group` may be null. `streams`: any rank may read weights from its files in a pass.
  Dispatcher(Decoder& decoder, WeightStore& weights, Device& device, Communicator& communicator,
             ProcessGroup* group, const Paging& paging, bool streams)
      : decoder_(decoder),
        weights_(weights),
        device_(device),
        communicator_(communicator),
        group_(group),
        page_tokens_(paging.page_tokens),
        streams_(streams) {}

  // The reader is given indices into the batch's output rows; for kDraft, into all its rows.
  // `state_rows` is for the draft layer. If this throws, what the reader was given is void.
  void run(PassKind kind, const Batch& batch, const LogitsReader& reader = {},
           const std::vector<int32_t>& state_rows = {});

  // For the other ranks. Returns when rank 0 calls dismiss().
  void follow();
  void dismiss();
  // Only this rank is watched, but none replays a graph meanwhile. Null: none.
  void instrument(Instrument* instrument);

  // Why no more passes can run, or nothing. Any thread may ask.
  std::string failure() const;

 private:
  void run_alone(PassKind kind, const Batch& batch, const LogitsReader& reader,
                 const std::vector<int32_t>& state_rows);
  void fail_for_good(std::string reason);
  void probe_device();
  std::string gather_read_errors();
  void carry_out(PassKind kind, const Batch& batch, const LogitsReader& reader,
                 const std::vector<int32_t>& state_rows);

  Decoder& decoder_;
  WeightStore& weights_;
  Device& device_;
  Communicator& communicator_;
  ProcessGroup* group_;
  int page_tokens_;
  bool streams_;
  bool is_profiled_ = false;
  std::vector<int32_t> message_;
  std::string failure_;  // The device's, or another rank's. Written once, before the flag.
  std::atomic<bool> has_failed_ = false;
};

// If `work` throws, this rank has fallen out of step, and so the job fails.
template <typename Work>
auto in_step(ProcessGroup* group, const Work& work) {
  try {
    return work();
  } catch (const std::exception& error) {
    if (group != nullptr) group->abandon(error.what());
    throw;
  }
}

}  // namespace abyssal
