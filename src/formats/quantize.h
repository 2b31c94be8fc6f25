#pragma once

#include "formats/packed_matrix.h"

namespace abyssal {

// Turns a panel of finite values, [padded columns][16 rows], into the codes and scales that
// pack_panel takes. The codes replace the values.
void quantize_panel(const MatrixLayout& layout, float* values, float* scales);

}  // namespace abyssal
