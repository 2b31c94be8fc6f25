// Random traffic through the scheduler, with hashes in place of a model.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

#include "engine/scheduler.h"

namespace abyssal {
namespace {

constexpr int kSequences = 4;
constexpr int kDrafts = 3;
constexpr int kRequests = 60;

// For each position, a hash of the tokens up to it.
std::vector<uint64_t> hashes_of(std::span<const Token> tokens, int salt) {
  std::vector<uint64_t> hashes;
  for (uint64_t hash = salt; const Token token : tokens)
    hashes.push_back(hash = hash * 1000003 + token + 1);
  return hashes;
}

class Traffic {
 public:
  // With a window, all is larger, so that the sliding pages are fewer than the lasting ones.
  Traffic(int seed, int chunk, bool reuses_prefixes, int window = 0)
      : generator_(seed),
        chunk_(chunk),
        window_(window),
        checks_drafts_(seed % 2 == 0),
        scheduler_({pages_, chunk, kSequences, reuses_prefixes, checks_drafts_, paging_,
                    sliding_pages_}) {}

  void run() {
    for (int steps = 0; next_id_ < kRequests || !live_.empty(); ++steps) {
      ASSERT_LT(steps, 100000) << "somebody never finishes";
      if (next_id_ < kRequests && (live_.empty() || below(20) == 0)) arrive();
      if (below(150) == 0) pause(any_live());
      if (below(10) == 0) resume(any_live());
      if (below(100) == 0) scheduler_.set_priority(any_live(), below(2));
      if (below(150) == 0) remove(any_live());
      if (below(1000) == 0) preempt_all();
      if (scheduler_.empty()) continue;
      ASSERT_NO_FATAL_FAILURE(step());
      ASSERT_NO_FATAL_FAILURE(audit());
    }
    // No page has been lost or doubled if one sequence can still have them all.
    scheduler_.add(next_id_, std::vector<Token>(slots_.size()));
    scheduler_.schedule();
    const std::span<const PageId> pages = scheduler_.pages(next_id_);
    EXPECT_EQ(std::set(pages.begin(), pages.end()).size(), pages_);
  }

  int64_t preemptions() const { return scheduler_.occupancy().preemptions; }
  int reused() const { return reused_; }

 private:
  struct Live {
    int prompt_size = 0;
    int final_size = 0;
    int next_output = 0;
    bool scores_prompt = false;
    bool decodes = false;
  };

  struct Slot {
    uint64_t record = 0;
    uint64_t draft_entry = 0;  // It also depends on the next token.
  };

  int below(size_t limit) { return static_cast<int>(generator_() % limit); }
  // Nearly all are 0, so that sequences share prefixes and part at any position.
  Token token() { return below(100L * scale_) == 0 ? 1 : 0; }

  RequestId any_live() { return std::next(live_.begin(), below(live_.size()))->first; }
  // Equal tokens under different salts get different hashes, so sharing a page would show.
  static int salt_of(RequestId id) { return id % 4 == 0 ? 1 : 0; }

  static Slot& slot(std::vector<Slot>& slots, std::span<const PageId> pages, int position) {
    return slots.at(pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
  }

  // Calls visit(slot) for each cache that keeps that position.
  void for_each_slot(RequestId id, int position, const auto& visit) {
    visit(slot(slots_, scheduler_.pages(id), position));
    if (window_ > 0) visit(slot(sliding_slots_, scheduler_.sliding_pages(id), position));
  }

  void arrive() {
    std::vector<Token> prompt(below(3) == 0 ? kPageTokens * (1 + below(3L * scale_)) + below(2)
                                            : 1 + below(250L * scale_));
    std::ranges::generate(prompt, [&] { return token(); });
    const auto size = static_cast<int>(prompt.size());
    const bool scores_prompt = below(5) == 0;
    live_[next_id_] = {size, size + 1 + below(150), scores_prompt ? 0 : size - 1, scores_prompt};
    scheduler_.add(next_id_, prompt, scores_prompt, std::to_string(salt_of(next_id_)));
    ++next_id_;
  }

  void pause(RequestId id) {
    scheduler_.pause(id, below(2) == 0);
    live_.at(id).decodes = false;
    paused_.insert(id);
  }

  void resume(RequestId id) {
    scheduler_.resume(id);
    paused_.erase(id);
  }

  void remove(RequestId id) {
    scheduler_.remove(id);
    live_.erase(id);
    paused_.erase(id);
  }

  void preempt_all() {
    scheduler_.preempt_all();
    for (auto& [id, live] : live_) live.decodes = false;
  }

  void step() {
    const int64_t preempted_before = preemptions();
    const Scheduler::Step step = scheduler_.schedule();
    ASSERT_TRUE(step.batch.rows() > 0 || !paused_.empty());
    ASSERT_LE(step.batch.rows(), chunk_ + (1 + kDrafts) * kSequences);
    for (auto& [id, live] : live_) {
      const bool ran = std::ranges::count(step.requests, id) > 0;
      ASSERT_FALSE(ran && paused_.contains(id));
      const auto room = scheduler_.pages(id).size() * kPageTokens;
      const bool due = live.decodes && room >= scheduler_.tokens(id).size();
      ASSERT_TRUE(ran || !due || preemptions() > preempted_before) << "a decode was stalled";
      live.decodes = false;
    }

    // As in the model, all rows write before any reads.
    for (size_t i = 0; i < step.requests.size(); ++i) write(step, i);
    for (size_t i = 0; i < step.requests.size(); ++i) ASSERT_NO_FATAL_FAILURE(finish(step, i));
    scheduler_.publish();
    for (const RequestId id : step.requests) {
      if (live_.contains(id) && std::ssize(scheduler_.tokens(id)) == live_[id].final_size)
        remove(id);
    }
  }

  void write(const Scheduler::Step& step, size_t index) {
    const Segment& segment = step.batch.segments[index];
    const std::span<const Token> known = scheduler_.tokens(step.requests[index]);
    std::vector<Token> tokens(known.begin(), known.begin() + segment.cached);
    const auto rows = step.batch.tokens.begin() + segment.first_row;
    tokens.insert(tokens.end(), rows, rows + segment.rows);
    const std::vector<uint64_t> hashes = hashes_of(tokens, salt_of(step.requests[index]));
    for (int position = segment.cached; position < segment.length(); ++position) {
      slot(slots_, segment.pages, position) = {hashes[position], 0};
      if (window_ > 0)
        slot(sliding_slots_, segment.sliding_pages, position) = {hashes[position], 0};
    }
  }

  // Checks what the segment reads and which logits it gives, and then samples and drafts.
  void finish(const Scheduler::Step& step, size_t index) {
    const Segment& segment = step.batch.segments[index];
    const RequestId id = step.requests[index];
    Live& live = live_.at(id);
    std::vector<uint64_t> hashes = hashes_of(scheduler_.tokens(id), salt_of(id));
    const auto is_right = [&](const Slot& found, int position) {
      return found.record == hashes[position] && (!checks_drafts_ || position >= segment.cached ||
                                                  found.draft_entry == hashes[position + 1]);
    };
    for (int position = 0; position < segment.length(); ++position) {
      ASSERT_TRUE(is_right(slot(slots_, segment.pages, position), position));
      if (window_ == 0 || position + window_ <= segment.cached) continue;
      ASSERT_TRUE(is_right(slot(sliding_slots_, segment.sliding_pages, position), position));
    }

    int sampled = 0;
    for (const int row : step.batch.output_rows) {
      if (row < segment.first_row || row >= segment.first_row + segment.rows) continue;
      const int position = segment.cached + row - segment.first_row;
      if (!live.scores_prompt && position < live.prompt_size - 1) continue;  // A check for NaN.
      ASSERT_EQ(position, live.next_output++);
      sampled += live.next_output >= live.prompt_size ? 1 : 0;
    }
    if (live.next_output == live.prompt_size && sampled > 0) reused_ += scheduler_.reused(id);
    if (sampled > 0) {
      scheduler_.append(id, token(), below(sampled));
      hashes = hashes_of(scheduler_.tokens(id), salt_of(id));
      const auto size = static_cast<int>(hashes.size());
      const int wanted = std::clamp(live.final_size - size - 1, 0, below(1 + kDrafts));
      std::vector<Token> drafts(scheduler_.make_room_for_drafts(id, wanted));
      std::ranges::generate(drafts, [&] { return token(); });
      // The draft layer writes ahead.
      for (int position = size - 1; position < size - 1 + std::ssize(drafts); ++position)
        for_each_slot(id, position, [](Slot& ahead) { ahead = {}; });
      scheduler_.add_drafts(id, drafts);
      live.next_output = size - 1;
      live.decodes = true;
    }
    const int stood = std::min(segment.length(), static_cast<int>(hashes.size()) - 1);
    for (int position = segment.cached; position < stood; ++position)
      for_each_slot(id, position, [&](Slot& own) { own.draft_entry = hashes[position + 1]; });
  }

  void audit() {
    std::set<PageId> held;
    int running = 0;
    int waiting = 0;
    for (const auto& [id, live] : live_) {
      const std::span<const PageId> pages = scheduler_.pages(id);
      held.insert(pages.begin(), pages.end());
      running += pages.empty() ? 0 : 1;
      waiting += pages.empty() && !paused_.contains(id) ? 1 : 0;
    }
    const Occupancy occupancy = scheduler_.occupancy();
    ASSERT_EQ(occupancy.used_pages, held.size());
    ASSERT_LE(occupancy.used_pages + occupancy.cached_pages, pages_);
    ASSERT_EQ(occupancy.running, running);
    ASSERT_EQ(occupancy.waiting, waiting);
    ASSERT_LE(running, kSequences);
  }

  std::mt19937 generator_;
  int chunk_;
  int window_;
  int scale_ = window_ > 0 ? 4 : 1;
  int pages_ = window_ > 0 ? 26 : 9;
  Paging paging_{kPageTokens, ceil_div(window_, kPageTokens)};
  int sliding_pages_ = sliding_pages_for(paging_, kSequences, chunk_);
  bool checks_drafts_;
  Scheduler scheduler_;
  std::map<RequestId, Live> live_;
  std::set<RequestId> paused_;
  std::vector<Slot> slots_ = std::vector<Slot>(int64_t{pages_} * kPageTokens);
  std::vector<Slot> sliding_slots_ = std::vector<Slot>(int64_t{sliding_pages_} * kPageTokens);
  RequestId next_id_ = 0;
  int reused_ = 0;
};

TEST(Scheduler, RandomTrafficLosesNoPageAndMixesNothing) {
  for (int seed = 0; const int chunk : {1, 7, 48, 64, 100, 512}) {
    for (const bool reuses_prefixes : {false, true, true, true}) {
      SCOPED_TRACE(testing::Message() << "seed " << ++seed);
      Traffic traffic(seed, chunk, reuses_prefixes);
      ASSERT_NO_FATAL_FAILURE(traffic.run());
      EXPECT_GT(traffic.preemptions(), 0);
      EXPECT_EQ(traffic.reused() > 0, reuses_prefixes);
    }
  }
}

TEST(Scheduler, RandomTrafficAlwaysFindsItsWindows) {
  for (int seed = 0; const int chunk : {30, 64, 200}) {
    for (const auto& [reuses_prefixes, window] :
         {std::pair(false, 40), {true, 40}, {true, 64}, {true, 100}}) {
      SCOPED_TRACE(testing::Message() << "seed " << ++seed);
      Traffic traffic(seed, chunk, reuses_prefixes, window);
      ASSERT_NO_FATAL_FAILURE(traffic.run());
      EXPECT_GT(traffic.preemptions(), 0);
      EXPECT_EQ(traffic.reused() > 0, reuses_prefixes);
    }
  }
}

}  // namespace
}  // namespace abyssal
