#pragma once

#include <string>

#include "abyssal/abyssal.h"
#include "backend/cuda/runtime.h"

namespace abyssal::bench {

struct Card {
  const cuda::Stream& stream;
  bool small;  // Shapes that only show that the program works.
  Ceilings ceilings = {};

  // A line of the table, with the shares of the two ceilings.
  void report(const std::string& name, double seconds, double bytes, double multiply_adds,
              const std::string& remark = "") const;
};

// Those that return something say whether all results were right.
bool time_operators(const Card& card);
void time_products(const Card& card);
void time_the_rest_of_a_step(const Card& card);
// Holds it to the CPU in every way of running it. Each of the two is in the format that it names.
bool check_model(const Card& card, const ModelSource& exact, const ModelSource& q4);
bool check_families(const Card& card);
bool time_model(const Card& card, const ModelSource& model);

}  // namespace abyssal::bench
