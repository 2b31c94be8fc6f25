#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "abyssal/request.h"

namespace abyssal {

using PageId = int32_t;
constexpr int kPageTokens = 64;

// A segment this short is a decode step, perhaps with drafts. On a CPU each of its rows gets the
// very bits that it would get alone.
constexpr int kMaxDecodeRows = 8;

// Consecutive tokens of one sequence, in consecutive rows of a batch.
struct Segment {
  int first_row = 0;
  int rows = 0;
  int cached = 0;                 // Tokens before these, so also the position of the first row.
  std::span<const PageId> pages;  // Position p lies in pages[p / kPageTokens].

  int length() const { return cached + rows; }
};

// Any mix of prompt chunks and decode steps.
struct Batch {
  std::vector<Token> tokens;  // One for each row.
  std::vector<Segment> segments;
  std::vector<int32_t> output_rows;  // Those that need logits, in order.

  int rows() const { return static_cast<int>(tokens.size()); }

  void append(std::span<const Token> chunk, int cached, std::span<const PageId> pages) {
    segments.push_back({rows(), static_cast<int>(chunk.size()), cached, pages});
    tokens.insert(tokens.end(), chunk.begin(), chunk.end());
  }
};

// Consecutive segments of the prepared batch.
struct SegmentRange {
  int first = 0;
  int count = 0;
};

}  // namespace abyssal
