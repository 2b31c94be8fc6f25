#include "engine/mtp_drafter.h"

#include <utility>

namespace abyssal {

void MtpDrafter::write_kv(std::span<const DraftJob> jobs) {
  Batch batch;
  std::vector<int32_t> state_rows;
  const auto flush = [&] {
    if (batch.rows() > 0) dispatcher_.run(PassKind::kDraftKv, batch, {}, state_rows);
    batch = {};
    state_rows.clear();
  };
  for (const DraftJob& job : jobs) {
    const Segment& accepted = job.accepted;
    const int rows =
        job.wanted > 0 ? accepted.rows - 1 : accepted.rows;  // Drafting caches the last.
    if (rows == 0) continue;
    if (batch.rows() + rows > most_rows_) flush();
    batch.append(job.tokens.subspan(accepted.cached + 1, rows), accepted.cached, accepted.pages,
                 accepted.sliding_pages);
    for (int i = 0; i < rows; ++i) state_rows.push_back(accepted.first_row + i);
  }
  flush();
}

void MtpDrafter::propose(std::span<DraftJob> jobs, const LogitsReader& reader) {
  write_kv(jobs);

  const std::vector<int32_t> shortlist = head_.shortlist(jobs);
  std::vector<int32_t> state_row_of(jobs.size());
  for (size_t i = 0; i < jobs.size(); ++i)
    state_row_of[i] = jobs[i].accepted.first_row + jobs[i].accepted.rows - 1;
  for (int place = 0;; ++place) {
    Batch batch;
    std::vector<int32_t> state_rows;
    std::vector<int> job_of;
    for (size_t i = 0; i < jobs.size(); ++i) {
      const DraftJob& job = jobs[i];
      if (place >= job.wanted) continue;
      state_rows.push_back(std::exchange(state_row_of[i], batch.rows()));
      job_of.push_back(static_cast<int>(i));
      const Token latest = job.latest();
      batch.append({&latest, 1}, job.accepted.length() - 1 + place, job.accepted.pages,
                   job.accepted.sliding_pages);
    }
    if (batch.rows() == 0) return;
    const auto take = [&](int row, Logits& logits) { reader.take(job_of[row], logits); };
    const auto draw = [&](int row) {
      return reader.draw ? reader.draw(job_of[row]) : std::nullopt;
    };
    dispatcher_.run(PassKind::kDraft, batch, {take, draw, shortlist}, state_rows);
  }
}

}  // namespace abyssal
