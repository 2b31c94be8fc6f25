#pragma once

#include "weights/checksums.h"
#include "weights/weight_reader.h"

namespace abyssal {

// Copies weights, or one rank's shards of them, out of a converted file. That must outlive their
// readers.
OpenWeight cutting_from(const CheckedFile& file);

}  // namespace abyssal
