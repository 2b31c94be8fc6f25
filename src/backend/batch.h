#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "abyssal/request.h"
#include "backend/specs.h"

namespace abyssal {

using PageId = int32_t;
constexpr PageId kNoPage = -1;

constexpr int kMaxLookback = 7;  // How many earlier tokens a model may need to know by their ids.

// Consecutive tokens of one sequence, in consecutive rows of a batch.
struct Segment {
  int first_row = 0;
  int rows = 0;
  int cached = 0;                 // Tokens before these, so also the position of the first row.
  std::span<const PageId> pages;  // Position p lies in pages[p / RecordSpec::page_tokens].
  // The same for caches with a window. Only those of its rows and their windows are valid.
  std::span<const PageId> sliding_pages = {};
  // The tokens before these, or at least the last kMaxLookback of them. Only Engram needs any.
  std::span<const Token> before = {};

  int length() const { return cached + rows; }
};

// Any mix of prompt chunks and decode steps.
struct Batch {
  std::vector<Token> tokens;  // One for each row.
  std::vector<Segment> segments;
  std::vector<int32_t> output_rows;  // Those that need logits, in order.

  int rows() const { return static_cast<int>(tokens.size()); }

  void append(std::span<const Token> chunk, int cached, std::span<const PageId> pages,
              std::span<const PageId> sliding_pages = {}, std::span<const Token> before = {}) {
    segments.push_back(
        {rows(), static_cast<int>(chunk.size()), cached, pages, sliding_pages, before});
    tokens.insert(tokens.end(), chunk.begin(), chunk.end());
  }
};

// Consecutive segments of the prepared batch.
struct SegmentRange {
  int first = 0;
  int count = 0;
};

}  // namespace abyssal
