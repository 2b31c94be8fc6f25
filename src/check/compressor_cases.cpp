#include "check/cases.h"

namespace abyssal::check {
namespace {

// Consecutive segments of one sequence, and how many of their rows are then taken back.
struct Step {
  std::vector<int> segments;
  int rejected = 0;
};

// Two sequences take the steps side by side, the second one row ahead.
Case compress(int ratio, int groups, int width, const std::vector<Step>& steps) {
  return [=](Backend& backend) {
    Operands make(backend);
    const int inputs = groups * width;
    const std::vector<PageId> unused(3);
    const std::vector<PageId> tables[] = {{3, 0, 4}, {1, 5, 2}};
    const auto cache = backend.make_cache({RecordSpec::Kind::kCompressorInput, CacheFormat::kF32, 1,
                                           inputs, inputs, 1, groups * ratio, 4 * kPageTokens},
                                          6);
    const Tensor bias = make.random(ratio, 1, inputs, 3);
    Outcome all;
    int cached[] = {0, 0};
    for (const Step& step : steps) {
      Batch batch;
      for (const int sequence : {0, 1}) {
        for (int rows : step.segments) {
          rows += cached[sequence] == 0 ? sequence : 0;
          batch.append(std::vector<Token>(rows), cached[sequence], unused, tables[sequence]);
          cached[sequence] += rows;
        }
        cached[sequence] -= step.rejected;
      }
      backend.prepare(batch);
      const Tensor out = make.poisoned(batch.rows(), 1, width);
      backend.compress(*cache, make.random(batch.rows(), 1, 2 * inputs, 4), bias, out);
      const Outcome own = make.outcome(out);
      all.values.insert(all.values.end(), own.values.begin(), own.values.end());
      all.width = own.width;
    }
    return all;
  };
}

}  // namespace

void add_compressor_operations(std::vector<Operation>& operations) {
  // Drafts are rejected across the ends of groups and of a page.
  const std::vector<Step> steps = {{{5}},       {{1}},      {{4}, 3}, {{119}},  {{4}, 3}, {{1}},
                                   {{8, 8, 8}}, {{100, 2}}, {{8}, 7}, {{4}, 1}, {{290}}};
  operations.push_back({"compress",
                        kRounding,
                        {compress(4, 2, 22, {{{5}}, {{4}, 2}, {{9}}}), compress(4, 2, 128, steps),
                         compress(128, 1, 70, steps)},
                        false,
                        {0}});
  operations.back().needs = optional_operation::kCompress;
}

}  // namespace abyssal::check
