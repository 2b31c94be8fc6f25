// The report that a card's owner can paste into an issue.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace abyssal::bench {

constexpr int kNotRun = 77;  // The exit status of a step that lacks a tool.

struct Step {
  const char* name;
  int seconds;  // Its share of the time. It also gets what earlier ones have left.
};

struct Ending {
  int status;  // 124 if it ran out of time, and 127 if there is no such program.
  std::string output;
};

Ending run_for(int seconds, std::vector<std::string> command);
std::string own_path();

// Runs each step in a process of its own, since a GPU's fault ends all its work. Prints Markdown,
// and returns whether none went wrong.
bool report(std::span<const Step> steps, const std::vector<std::string>& arguments);

}  // namespace abyssal::bench
