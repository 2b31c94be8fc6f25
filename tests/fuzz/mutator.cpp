// A short, seeded run of a fuzzer that needs no Clang: each input is a seed with a few edits.
#include <algorithm>
#include <array>
#include <iostream>
#include <random>

#include "fuzz.h"

namespace {

constexpr std::array kValues = {
    "0",    "-1", "1",  "2",    "3",    "7",     "33",         "0.5",        "null",
    "true", "[]", "{}", "\"\"", "2048", "65536", "2147483647", "4294967296", "18446744073709551615",
    "1e308"};

void mutate(std::string& input, std::mt19937& generator) {
  const size_t at = generator() % input.size();
  const size_t number = input.find_first_of("0123456789", at);
  switch (generator() % 8) {
    case 0:
      input.resize(at + 1);
      break;
    case 1:
    case 2:
      input[at] = static_cast<char>(generator());
      break;
    case 3:
    case 4:
      if (number != input.npos) input[number] = static_cast<char>('0' + generator() % 10);
      break;
    default:
      if (number == input.npos) break;
      input.replace(number, input.find_first_not_of("0123456789.", number) - number,
                    kValues[generator() % kValues.size()]);
  }
}

void run(const std::string& input) {
  LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(input.data()), input.size());
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> seeds = abyssal::fuzz::seeds();
  std::ranges::for_each(seeds, run);
  if (abyssal::fuzz::accepted() != std::ssize(seeds)) {
    std::cerr << "a valid seed was refused\n";
    return 1;
  }
  const int rounds = argc > 1 ? std::stoi(argv[1]) : 1000;
  std::mt19937 generator(1);
  for (int round = 0; round < rounds; ++round) {
    std::string input = seeds[round % seeds.size()];
    for (unsigned edits = 1 + generator() % 3; edits > 0; --edits) mutate(input, generator);
    run(input);
  }
  std::cout << abyssal::fuzz::accepted() << " of " << rounds << " inputs were accepted\n";
}
