#pragma once

#include "engine/dispatcher.h"
#include "engine/drafter.h"

namespace abyssal {

// Drafts with the model's own draft layer, which runs again on its own output for each further one.
//
// Entries made from drafts are never taken out of its caches. They lie past the end of the
// sequence, and the next step's true entries replace them before anything reads them.
class MtpDrafter final : public Drafter {
 public:
  // `head_share`: of the bytes that a token reads, those of the output head.
  MtpDrafter(Dispatcher& dispatcher, int most_rows, int vocab_size, double head_share)
      : dispatcher_(dispatcher),
        most_rows_(most_rows),
        vocab_size_(vocab_size),
        head_share_(head_share) {}

  void propose(std::span<DraftJob> jobs, const LogitsReader& reader) override;

 private:
  void write_kv(std::span<const DraftJob> jobs);

  Dispatcher& dispatcher_;
  int most_rows_;  // In a pass.
  int vocab_size_;
  double head_share_;
};

}  // namespace abyssal
