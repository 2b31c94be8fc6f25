// The report that a card's owner can paste into an issue.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace abyssal::bench {

// Exit statuses.
constexpr int kNotRun = 77;  // The step lacks a tool.
constexpr int kOutOfTime = 124;
constexpr int kNoSuchProgram = 127;

struct Step {
  const char* name;
  int seconds;               // Its share of the time. It also gets what earlier ones have left.
  size_t characters = 4000;  // Of its output. GitHub takes 65,536 in all.
};

struct Ending {
  int status;
  std::string output;
};

Ending run_for(int seconds, std::vector<std::string> command);
std::string own_path();
void describe_machine();  // The step "machine".

// Runs each step in a process of its own, since a GPU's fault ends all its work. Prints Markdown,
// and returns whether none went wrong.
bool report(std::span<const Step> steps, const std::vector<std::string>& arguments);

}  // namespace abyssal::bench
