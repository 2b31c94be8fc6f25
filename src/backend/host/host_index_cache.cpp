#include "backend/host/host_index_cache.h"

#include <algorithm>

namespace abyssal {

MatrixLayout HostIndexCache::tile_layout(const RecordSpec& spec) {
  const WeightFormat format = spec.format == CacheFormat::kF32  ? WeightFormat::kF32
                              : spec.format == CacheFormat::kQ8 ? WeightFormat::kQ8
                                                                : WeightFormat::kFp8;
  return {format, 1, kPageTokens, spec.first_width};
}

void HostIndexCache::write(const Segment& segment, int position, const float* key,
                           float* scratch) const {
  const int row = position % kPageTokens;
  std::fill(std::copy_n(key, layout().columns, scratch), scratch + layout().padded_columns(), 0.0F);
  pack_row(layout(), scratch, row % kPanelRows,
           tile_with(segment.pages, position) + row / kPanelRows * layout().panel_bytes());
}

}  // namespace abyssal
