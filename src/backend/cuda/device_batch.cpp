#include "backend/cuda/device_batch.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace abyssal::cuda {
namespace {

constexpr int64_t kRowWords = sizeof(Row) / sizeof(int32_t);
constexpr int kMostReplayedRows = 256;  // Beyond, launches cost little beside the work.

// The scheduler keeps a sequence's segments together.
bool continues(const Segment& earlier, const Segment& later) {
  return earlier.sliding_pages.data() == later.sliding_pages.data() &&
         earlier.length() == later.cached;
}

}  // namespace

void DeviceBatch::reserve(int rows) {
  most_rows_ = rows;
  room_ = 0;
}

void DeviceBatch::serve(const RecordSpec& spec) {
  const Sight sight = Sight::of(spec);
  if (std::ranges::count(sights_, sight) > 0) return;
  sights_.push_back(sight);
  room_ = 0;
}

// Products take rows 8 at a time.
int DeviceBatch::padded_size() const {
  const int rows = batch_->rows();
  const int size =
      rows < 8 ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))) : round_up(rows, 8);
  return std::min(size, most_rows_);
}

int64_t DeviceBatch::place_of(int64_t sight, int row) const {
  return 1 + (sight * padded_size() + row) * kRowWords;
}

void DeviceBatch::put_segment(size_t index) {
  const std::vector<Segment>& segments = batch_->segments;
  const Segment& segment = segments[index];
  const auto put_table = [&](std::span<const PageId> pages) {
    const auto table = static_cast<int32_t>(std::ssize(words_) - place_of(std::ssize(sights_)));
    const size_t most = ceil_div(segment.length(), kPageTokens);  // Pages may be longer.
    std::ranges::copy(pages.first(std::min(most, pages.size())), std::back_inserter(words_));
    return table;
  };
  const int32_t table = put_table(segment.pages);
  const int32_t sliding_table = put_table(segment.sliding_pages);

  // A compressor takes all of a sequence's rows at once, so in a window they count as one run.
  size_t first = index;
  size_t last = index;
  while (first > 0 && continues(segments[first - 1], segments[first])) --first;
  while (last + 1 < segments.size() && continues(segments[last], segments[last + 1])) ++last;

  for (int sight = 0; const auto [ratio, window, bidirectional] : sights_) {
    const bool slides = window > 0;
    const int begin = segments[slides ? first : index].cached;
    const int end = segments[slides ? last : index].length();
    for (int position = segment.cached; position < segment.length(); ++position) {
      const int keys = (bidirectional ? segment.length() : position + 1) / ratio;
      const Row row{keys,
                    slides ? std::max(keys - window, 0) : 0,
                    slides ? sliding_table : table,
                    position - begin,
                    end - position,
                    (position + 1) % ratio == 0 ? position / ratio : -1};
      std::memcpy(&words_[place_of(sight, segment.first_row + position - segment.cached)], &row,
                  sizeof row);
    }
    ++sight;
  }
}

bool DeviceBatch::upload(const Batch& batch) {
  require(batch.rows() <= most_rows_, "internal error: a batch is over the GPU's capacity");
  batch_ = &batch;
  padded_ = false;
  const int64_t tables_at = place_of(std::ssize(sights_));
  words_.resize(tables_at);
  words_[0] = batch.rows();
  const Row padding;
  for (int64_t at = 1; at < tables_at; at += kRowWords)
    std::memcpy(&words_[at], &padding, sizeof padding);
  for (size_t index = 0; index < batch.segments.size(); ++index) put_segment(index);

  const bool moves = std::ssize(words_) > room_;
  if (moves) {
    room_ = std::ssize(sights_) * most_rows_ * kRowWords +
            std::max<int64_t>(4 * (std::ssize(words_) - tables_at), 1 << 12);
    memory_ = allocate_on(device_, room_ * 4);
  }
  uploader_.upload(std::as_bytes(std::span(words_)), memory_.get());
  return moves;
}

int DeviceBatch::pad() {
  padded_ = batch_->rows() <= kMostReplayedRows;
  return padded_ ? padded_size() : 0;
}

Rows DeviceBatch::rows(SegmentRange range, const RecordSpec& spec) const {
  if (range.count == 0) return {};
  const std::span segments = std::span(batch_->segments).subspan(range.first, range.count);
  int end = segments.back().first_row + segments.back().rows;
  if (padded_ && end == batch_->rows()) end = padded_size();
  const int64_t sight = std::ranges::find(sights_, Sight::of(spec)) - sights_.begin();
  const auto* words = reinterpret_cast<const int32_t*>(memory_.get());
  return {reinterpret_cast<const Row*>(words + place_of(sight, first_row(range))),
          end - first_row(range), std::ranges::max(segments, {}, &Segment::rows).rows,
          words + place_of(std::ssize(sights_))};
}

const int32_t* DeviceBatch::live_rows() const {
  return padded_ ? reinterpret_cast<const int32_t*>(memory_.get()) : nullptr;
}

}  // namespace abyssal::cuda
