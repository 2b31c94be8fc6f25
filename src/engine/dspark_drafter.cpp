#include "engine/dspark_drafter.h"

namespace abyssal {

void DsparkDrafter::propose(std::span<DraftJob> jobs, const LogitsReader& reader) {
  std::vector<int> wanting;
  for (int job = 0; job < std::ssize(jobs); ++job) {
    if (jobs[job].wanted > 0) wanting.push_back(job);
  }
  for (size_t first = 0; first < wanting.size(); first += most_blocks_) {
    const size_t count = std::min(most_blocks_, wanting.size() - first);
    run_blocks(jobs, std::span(wanting).subspan(first, count), reader);
  }
}

void DsparkDrafter::run_blocks(std::span<const DraftJob> jobs, std::span<const int> chosen,
                               const LogitsReader& reader) {
  Batch batch;
  for (const int job : chosen) {
    const Segment& accepted = jobs[job].accepted;
    block_[0] = jobs[job].tokens.back();
    batch.append(block_, accepted.length(), accepted.pages, accepted.sliding_pages);
  }

  const auto wants_more = [&](int job) { return std::ssize(jobs[job].drafts) < jobs[job].wanted; };
  const auto take = [&](int block, Logits& logits) {
    if (wants_more(chosen[block])) reader.take(chosen[block], logits);
  };
  const auto draw = [&](int block) {
    return reader.draw && wants_more(chosen[block]) ? reader.draw(chosen[block]) : std::nullopt;
  };
  const auto latest = [&] {
    std::vector<Token> tokens;
    if (std::ranges::none_of(chosen, wants_more)) return tokens;
    for (const int job : chosen) tokens.push_back(jobs[job].latest());
    return tokens;
  };
  dispatcher_.run(PassKind::kDraftBlock, batch, {take, draw, head_.shortlist(jobs), latest});
}

}  // namespace abyssal
