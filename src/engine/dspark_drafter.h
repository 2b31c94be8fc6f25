#pragma once

#include "engine/dispatcher.h"
#include "engine/drafter.h"

namespace abyssal {

// Drafts with DSpark, whose caches the model's own pass has filled. Its rows see one another, so a
// block always runs whole.
class DsparkDrafter final : public Drafter {
 public:
  DsparkDrafter(Dispatcher& dispatcher, const DsparkConfig& config, int most_rows, HeadShare head)
      : dispatcher_(dispatcher),
        block_(config.block, config.noise),
        most_blocks_(std::min(most_rows, kLogitRows) / config.block),
        head_(head) {}

  int least_room() const override { return static_cast<int>(block_.size()) - 1; }
  bool drafts_at_once() const override { return true; }
  void propose(std::span<DraftJob> jobs, const LogitsReader& reader) override;

 private:
  void run_blocks(std::span<const DraftJob> jobs, std::span<const int> chosen,
                  const LogitsReader& reader);

  Dispatcher& dispatcher_;
  std::vector<Token> block_;
  size_t most_blocks_;  // In a pass.
  HeadShare head_;
};

}  // namespace abyssal
