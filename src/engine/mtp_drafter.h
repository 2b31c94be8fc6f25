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
  MtpDrafter(Dispatcher& dispatcher, int most_rows, HeadShare head)
      : dispatcher_(dispatcher), most_rows_(most_rows), head_(head) {}

  void propose(std::span<DraftJob> jobs, const LogitsReader& reader) override;

 private:
  void write_kv(std::span<const DraftJob> jobs);

  Dispatcher& dispatcher_;
  int most_rows_;  // In a pass.
  HeadShare head_;
};

}  // namespace abyssal
