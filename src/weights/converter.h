#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "abyssal/options.h"
#include "weights/weight_plan.h"

namespace abyssal {

// Writes the planned weights and the `side_files` (contents by name) into a folder that is new,
// empty or left by an interrupted run. The weights get their loadable name last, once all is on
// disk.
void write_converted(const std::filesystem::path& folder, const WeightPlan& plan,
                     WeightSource& source, const std::map<std::string, std::string>& side_files,
                     int threads, const Progress& progress);

}  // namespace abyssal
