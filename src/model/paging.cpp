#include "model/paging.h"

#include "model/attention/kind.h"

namespace abyssal {

Paging paging_of(const ModelConfig& config) {
  Paging paging;
  for (int layer = 0; layer < config.all_layers(); ++layer) {
    for (const RecordSpec& cache : config.attention->caches(layer, CacheFormat::kF32)) {
      paging.page_tokens = cache.page_tokens;
      paging.window_pages =
          std::max(paging.window_pages, ceil_div(cache.window, cache.page_tokens));
    }
  }
  return paging;
}

// A sequence holds the window of its last page boundary, the page after that, and perhaps the next
// for its drafts. Each page's worth of rows in the step adds one.
int sliding_pages_for(const Paging& paging, int sequences, int chunk) {
  if (paging.window_pages == 0) return 0;
  return sequences * (paging.window_pages + 2) +
         (chunk + sequences * kMaxDecodeRows) / paging.page_tokens;
}

}  // namespace abyssal
