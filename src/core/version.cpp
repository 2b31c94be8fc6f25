#include "abyssal/info.h"

namespace abyssal {

std::string version() { return ABYSSAL_VERSION; }

}  // namespace abyssal
