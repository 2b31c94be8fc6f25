// The whole public API.
#pragma once

#include "abyssal/benchmark.h"
#include "abyssal/check.h"
#include "abyssal/convert.h"
#include "abyssal/engine.h"
#include "abyssal/error.h"
#include "abyssal/evaluate.h"
#include "abyssal/info.h"
#include "abyssal/ops.h"
#include "abyssal/options.h"
#include "abyssal/ranks.h"
#include "abyssal/request.h"
