#pragma once

#include "backend/cuda/offload/streamer.h"

namespace abyssal::cuda {

// Runs some of the layer's experts in each of the ways that a prompt would.
ExpertRates time_experts(Backend& host, Link& link, Streamer& streamer, const Workbench& bench,
                         const Limits& limits, const OffloadedLayer& layer);

}  // namespace abyssal::cuda
