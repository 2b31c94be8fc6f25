#pragma once

#include "engine/drafter.h"
#include "model/decoder.h"

namespace abyssal {

// Drafts with the model's own draft layer, which runs again on its own output for each further one.
//
// Entries made from drafts are never taken out of its caches. They lie past the end of the
// sequence, and the next step's true entries replace them before anything reads them.
class MtpDrafter final : public Drafter {
 public:
  explicit MtpDrafter(Decoder& decoder) : decoder_(decoder), layer_(*decoder.draft_layer()) {}

  void follow(std::span<DraftJob> jobs, const LogitsReader& reader) override;

 private:
  void remember(std::span<const DraftJob> jobs);

  Decoder& decoder_;
  DraftLayer& layer_;
};

}  // namespace abyssal
