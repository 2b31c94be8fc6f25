#pragma once

#include <cstdint>

// Calls of operator new so far, on any thread.
int64_t allocation_count();
