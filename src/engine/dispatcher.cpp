#include "engine/dispatcher.h"

#include <exception>

#include "core/error.h"

namespace abyssal {
namespace {

// A message is the kind of pass, whether it is profiled, and then lists, each led by its length:
// the tokens, the output rows, the state rows and, after its rows and cached tokens, each segment's
// two tables of pages and the last of the tokens before it.

void append_list(std::vector<int32_t>& message, std::span<const int32_t> list) {
  message.push_back(static_cast<int32_t>(list.size()));
  message.insert(message.end(), list.begin(), list.end());
}

class MessageReader {
 public:
  explicit MessageReader(std::span<const int32_t> message) : left_(message) {}

  bool empty() const { return left_.empty(); }
  int32_t number() { return take(1)[0]; }
  std::span<const int32_t> list() { return take(number()); }

 private:
  std::span<const int32_t> take(size_t count) {
    return std::exchange(left_, left_.subspan(count)).first(count);
  }

  std::span<const int32_t> left_;
};

std::vector<int32_t> copy_of(std::span<const int32_t> list) { return {list.begin(), list.end()}; }

}  // namespace

void Dispatcher::carry_out(PassKind kind, const Batch& batch, const LogitsReader& reader,
                           const std::vector<int32_t>& state_rows) {
  switch (kind) {
    case PassKind::kModel:
      decoder_.prepare(batch);
      decoder_.read_logits(decoder_.forward(), reader);
      break;
    case PassKind::kDraft:
      decoder_.draft_layer()->prepare(batch, state_rows);
      decoder_.read_logits(decoder_.draft_layer()->forward(), reader);
      break;
    case PassKind::kDraftKv:
      decoder_.draft_layer()->prepare(batch, state_rows);
      decoder_.draft_layer()->write_kv();
      break;
    case PassKind::kDraftBlock:
      decoder_.draft_blocks(batch, reader);
      break;
    case PassKind::kRandomKv:
      decoder_.write_random_kv(batch);
  }
  communicator_.finish();
}

std::string Dispatcher::failure() const { return has_failed_ ? failure_ : weights_.failure(); }

void Dispatcher::fail_for_good(std::string reason) {
  if (has_failed_) return;
  failure_ = std::move(reason);
  has_failed_ = true;
}

// A GPU that has faulted refuses every later call, even one to wait for nothing.
void Dispatcher::probe_device() {
  try {
    device_.synchronize();
  } catch (const Error& error) {
    fail_for_good(concat("the device has failed: ", error.what()));
  }
}

void Dispatcher::run_alone(PassKind kind, const Batch& batch, const LogitsReader& reader,
                           const std::vector<int32_t>& state_rows) {
  try {
    carry_out(kind, batch, reader, state_rows);
  } catch (...) {
    probe_device();
    weights_.end_pass();  // These two may throw the cause.
    weights_.require_unchanged();
    throw;
  }
  if (streams_) probe_device();  // It may run the experts from a thread of its own.
  weights_.end_pass();
  weights_.require_unchanged();
  if (has_failed_) fail(failure_);
}

// A rank whose disk fails keeps step to the end of the pass, so only that pass is lost.
std::string Dispatcher::gather_read_errors() {
  if (!streams_) return "";
  constexpr char kLasts = '!';  // An error starts with this, or with a space.
  std::string own;
  try {
    weights_.end_pass();
  } catch (const Error& error) {
    own = concat(weights_.failure().empty() ? ' ' : kLasts, "rank ", group_->seat().rank, ": ",
                 error.what());
  }
  const std::string worst = std::ranges::max(group_->exchange(own));
  if (worst.empty()) return "";
  if (worst[0] == kLasts) fail_for_good(worst.substr(1));
  return worst.substr(1);
}

void Dispatcher::run(PassKind kind, const Batch& batch, const LogitsReader& reader,
                     const std::vector<int32_t>& state_rows) {
  if (const std::string reason = failure(); !reason.empty()) fail(reason);
  if (group_ == nullptr) return run_alone(kind, batch, reader, state_rows);

  message_.assign({static_cast<int32_t>(kind), is_profiled_ ? 1 : 0});
  append_list(message_, batch.tokens);
  append_list(message_, batch.output_rows);
  append_list(message_, state_rows);
  for (const Segment& segment : batch.segments) {
    message_.insert(message_.end(), {segment.rows, segment.cached});
    const size_t used = ceil_div(segment.length(), page_tokens_);
    for (const auto table : {segment.pages, segment.sliding_pages})
      append_list(message_, table.first(std::min(used, table.size())));
    append_list(message_,
                segment.before.last(std::min<size_t>(kMaxLookback, segment.before.size())));
  }

  // The others go on to the end of the pass, whatever the reader thinks of its logits.
  std::exception_ptr objection;
  const auto take = [&](int row, Logits& logits) {
    try {
      if (!objection) reader.take(row, logits);
    } catch (...) {
      objection = std::current_exception();
    }
  };
  const std::string read_error = in_step(group_, [&] {
    group_->broadcast(message_);
    carry_out(kind, batch, {take, reader.draw, {}, reader.latest}, state_rows);
    return gather_read_errors();
  });
  require(read_error.empty(), read_error);
  if (objection) std::rethrow_exception(objection);
}

void Dispatcher::follow() {
  in_step(group_, [&] {
    for (group_->broadcast(message_); !message_.empty(); group_->broadcast(message_)) {
      MessageReader read(message_);
      const auto kind = static_cast<PassKind>(read.number());
      device_.allow_graphs(read.number() == 0);
      const std::span<const Token> tokens = read.list();
      Batch batch;
      batch.output_rows = copy_of(read.list());
      const std::vector<int32_t> state_rows = copy_of(read.list());
      while (!read.empty()) {
        const int rows = read.number();
        const int cached = read.number();
        const std::span<const PageId> pages = read.list();
        const std::span<const PageId> sliding = read.list();
        batch.append(tokens.subspan(batch.rows(), rows), cached, pages, sliding, read.list());
      }
      carry_out(kind, batch, {}, state_rows);
      gather_read_errors();
    }
  });
}

void Dispatcher::instrument(Instrument* instrument) {
  decoder_.instrument(instrument);
  is_profiled_ = instrument != nullptr;
}

void Dispatcher::dismiss() {
  if (group_ == nullptr || group_->seat().rank > 0) return;
  message_.clear();
  group_->broadcast(message_);
}

}  // namespace abyssal
