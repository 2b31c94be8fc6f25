#include <cmath>
#include <iterator>

#include "check/cases.h"
#include "check/scene.h"
#include "core/error.h"
#include "core/random.h"
#include "formats/names.h"

namespace abyssal::check {
namespace {

// Small whole numbers, with `anchor` first in every 32 so that the scale of a block is exactly one.
// Every score is then exact in every format, and a right selection is the reference's to the
// letter.
std::vector<float> whole_numbers(uint64_t seed, int64_t rows, int width, float limit,
                                 float anchor) {
  std::vector<float> values(rows * width);
  fill_random(seed, limit, values.data(), std::ssize(values));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = anchor > 0 && i % width % kBlockColumns == 0 ? std::copysign(anchor, values[i])
                                                             : std::round(values[i]);
  }
  return values;
}

struct Blocks {
  int count = 0;  // 0: selection has one level.
  int keys = 0;
};

Case select(CacheFormat format, int heads, int width, int top_k,
            const std::vector<Sequence>& sequences, int ratio = 1, Blocks blocks = {}) {
  return [=](Backend& backend) {
    Operands make(backend);
    uint64_t seed = 0;
    const float key_anchor = format == CacheFormat::kFp8 ? kFp8Max : 127;
    const Scene scene(
        backend, {RecordSpec::Kind::kIndexKey, format, 1, width, 0, ratio, 0, ratio * kPageTokens},
        sequences, [&](KvCache& cache, int rows, bool poison) {
          backend.write_index_keys(
              cache,
              poison ? make.poisoned(rows, 1, width)
                     : make.contiguous(rows, whole_numbers(++seed, rows, width, 7, key_anchor)));
        });
    const int rows = scene.rows();
    const float query_anchor = format == CacheFormat::kQ8 ? 127 : 0;
    const auto make_queries = [&] {
      return make
          .contiguous(rows, whole_numbers(++seed, int64_t{rows} * heads, width, 7, query_anchor))
          .split_heads(heads);
    };
    const Tensor queries = make_queries();
    const Tensor head_weights = make.contiguous(rows, whole_numbers(++seed, rows, heads, 2, 0));
    Outcome outcome{{}, top_k};
    const auto record = [&](const auto& operation) {
      const IndexTensor out = make.indices(rows, std::vector(int64_t{rows} * top_k, -1));
      operation(out);
      std::ranges::copy(download(backend, out), std::back_inserter(outcome.values));
    };
    if (blocks.count == 0) {
      record([&](IndexTensor out) {
        backend.select(scene.cache(), scene.segments(), queries, head_weights, out);
      });
      return outcome;
    }
    // Other queries, within the blocks that the first have chosen.
    const IndexTensor chosen = make.indices(rows, std::vector(int64_t{rows} * blocks.count, -1));
    for (const bool are_given : {false, true}) {
      record([&](IndexTensor out) {
        backend.select_in_levels(scene.cache(), scene.segments(),
                                 are_given ? make_queries() : queries, head_weights,
                                 {chosen, blocks.keys, are_given}, out);
      });
    }
    return outcome;
  };
}

}  // namespace

void add_indexer_operations(std::vector<Operation>& operations) {
  // With two heads, many scores tie at zero.
  for (const CacheFormat format : {CacheFormat::kF32, CacheFormat::kFp8, CacheFormat::kQ8}) {
    operations.push_back(
        {concat("select ", name_of(format)),
         0,
         {select(format, 64, 128, 40, {{50, 1}, {500, 1}, {126, 3}, {190, 4}, {64, 8}}),
          select(format, 2, 40, 24, {{3, 2}, {0, 1}, {23, 2}, {2000, 2}, {0, 100}}),
          select(format, 50, 32, 1, {{0, 1}, {60, 40}}),
          select(format, 3, 32, 9, {{0, 1}, {70, 2}}),
          select(format, 40, 128, 30, {{0, 1}, {300, 4}, {61, 4}, {9, 1}})},
         false,
         {3}});
    operations.back().quick_gpu_cases = {4};
    operations.back().needs = optional_operation::kSelect;
    if (format == CacheFormat::kFp8) continue;

    // Rows that see no key, as many as are kept, and one more.
    operations.push_back(
        {concat("select entries ", name_of(format)),
         0,
         {select(format, 64, 128, 40, {{50, 1}, {700, 1}, {254, 3}, {158, 8}, {0, 5}}, 4),
          select(format, 3, 32, 9, {{0, 1}, {2, 70}, {1021, 4}}, 4)}});
    operations.back().needs = optional_operation::kCompress;

    // Rows with as many blocks as are kept and one more, blocks across tiles, and a lone block.
    operations.push_back(
        {concat("select_in_levels ", name_of(format)),
         0,
         {select(format, 32, 128, 20, {{9, 1}, {1500, 1}, {44, 8}, {700, 3}}, 1, {6, 8}),
          select(format, 2, 40, 11, {{0, 1}, {0, 100}, {1021, 40}}, 2, {3, 5}),
          select(format, 3, 32, 1, {{0, 1}, {60, 9}}, 1, {1, 7})}});
    operations.back().needs = optional_operation::kSelectInLevels;
    if (format == CacheFormat::kQ8) operations.back().quick_gpu_cases = {2};
  }
}

}  // namespace abyssal::check
