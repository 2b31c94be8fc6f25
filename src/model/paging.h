// How a model's KV caches are cut into pages.
//
// A lasting page stays as long as its sequence. Caches with a window lie in a second pool, whose
// sliding pages a sequence holds only near its end. A page of either kind covers the same tokens in
// every layer.
#pragma once

#include "backend/specs.h"

namespace abyssal {

struct ModelConfig;

struct Paging {
  int page_tokens = kPageTokens;
  int window_pages = 0;  // How many pages back a window reaches. 0: there are no sliding pages.
};

Paging paging_of(const ModelConfig& config);

struct Capacity {
  int rows = 0;  // In one batch, or in one chunk of a long batch.
  int pages = 0;
  int sliding_pages = 0;
  // With experts on disk a batch may be long, so that each is read once for all its chunks.
  int streamed_rows = 0;
  int prompt_chunks = 1;  // What a batch has room for, beside its decode rows.
  int expert_rows = 0;    // As `streamed_rows`, for experts in RAM with many threads or a GPU.

  int batch_rows() const { return std::max({rows, streamed_rows, expert_rows}); }
  int pages_of(const RecordSpec& cache) const { return cache.window > 0 ? sliding_pages : pages; }
};

// So many that no step of that many sequences and prompt rows ever lacks one.
int sliding_pages_for(const Paging& paging, int sequences, int chunk);

}  // namespace abyssal
