#include <algorithm>
#include <cmath>
#include <numbers>

#include "check/cases.h"
#include "check/scene.h"
#include "core/error.h"
#include "formats/names.h"

namespace abyssal::check {
namespace {

// Scores then have a deviation near 4, so that a few keys take most of the weight.
constexpr float kPeakedQueries = 12;
// A score's rounding error grows with its size, and becomes a relative error of its weight.
constexpr double kPeakedRounding = 5e-5;
// In integers, a query's codes average 2900 and a key's reach 11585. That moves such a score by a
// deviation of about 4e-4, and the worst row by under four of those. A BF16 cache's own rounding is
// 16 times as coarse, and a q8 cache's 40 times.
constexpr double kIntegerRounding = 1.5e-3;
// The reference rounds queries, keys and values as the tensor cores' operands are. That leaves the
// softmax's weights, each of which BF16 moves by up to 2^-8, and FP16 by up to 2^-11.
double weight_rounding(CacheFormat format) {
  if (format == CacheFormat::kF32) return kPeakedRounding;
  return format == CacheFormat::kF16 ? 0x1p-11 : 0x1p-8;
}

Scene make_scene(Backend& backend, Operands& make, const RecordSpec& spec,
                 const std::vector<Sequence>& sequences) {
  return {backend, spec, sequences, [&](KvCache& cache, int rows, bool poison) {
            const Tensor records = poison ? make.poisoned(rows, spec.groups, spec.width())
                                          : make.random(rows, spec.groups, spec.width());
            backend.write_cache(cache, records.columns(0, spec.first_width),
                                records.columns(spec.first_width, spec.second_width));
          }};
}

// Positions spread over each row's prefix. Entries that must not be read are far out of range.
IndexTensor make_selection(Operands& make, const Batch& batch, int top_k, int ratio = 1) {
  std::vector<int32_t> positions(int64_t{batch.rows()} * top_k, INT32_MAX);
  for (const Segment& segment : batch.segments) {
    for (int64_t index = 0; index < segment.rows; ++index) {
      const int64_t visible = (segment.cached + index + 1) / ratio;
      const int64_t count = std::min<int64_t>(visible, top_k);
      for (int i = 0; i < count; ++i) {
        positions[(segment.first_row + index) * top_k + i] =
            static_cast<int32_t>(i * visible / count);
      }
    }
  }
  return make.indices(batch.rows(), positions);
}

Queries make_queries(Operands& make, int rows, int heads, int first_width, int second_width) {
  const Tensor first = make.random(rows, heads, first_width, kPeakedQueries);
  const Tensor second =
      second_width > 0 ? make.random(rows, heads, second_width, kPeakedQueries) : Tensor();
  return {first, second, 1 / std::sqrt(static_cast<float>(first_width + second_width))};
}

Case attend(const RecordSpec& spec, int heads, const std::vector<Sequence>& sequences,
            int top_k = 0, bool gives_max_and_lse = false) {
  return [=](Backend& backend) {
    Operands make(backend);
    const Scene scene = make_scene(backend, make, spec, sequences);
    Queries queries = make_queries(make, scene.rows(), heads, spec.first_width,
                                   spec.key_width() - spec.first_width);
    if (top_k > 0) queries.selection = make_selection(make, scene.batch(), top_k);
    const Tensor out =
        spec.latent() ? queries.first : make.poisoned(scene.rows(), heads, spec.value_width());
    if (gives_max_and_lse) queries.max_and_lse = make.poisoned(scene.rows(), heads, 2);
    backend.attend(scene.cache(), scene.segments(), queries, out);
    return make.outcome(gives_max_and_lse ? queries.max_and_lse : out);
  };
}

// The records show in what the queries then attend to. `normed` columns of both are.
Case rotate_and_cache(const RecordSpec& spec, int normed, int first_rotated, RopeLayout layout) {
  return [=](Backend& backend) {
    constexpr int kHeads = 6;
    const int width = spec.key_width();
    Operands make(backend);
    const auto project = [&](KvCache& cache, Tensor queries, int rows) {
      const bool has_values = spec.kind == RecordSpec::Kind::kKeyValue;
      const Tensor norm = normed > 0 ? make.random(1, 1, normed) : Tensor();
      backend.rotate_and_cache(cache,
                               {{queries, norm, first_rotated},
                                {make.random(rows, spec.groups, width), norm, first_rotated},
                                has_values ? make.random(rows, spec.groups, width) : Tensor(),
                                make.random(rows, 1, width - first_rotated),
                                layout,
                                1e-3F});
    };
    const Scene scene(backend, spec, {{0, 1}, {70, 1}, {2, 5}},
                      [&](KvCache& cache, int rows, bool) { project(cache, {}, rows); });
    const Tensor queries = make.random(scene.rows(), kHeads, width);
    project(scene.cache(), queries, scene.rows());
    const Tensor out = make.poisoned(scene.rows(), kHeads, spec.value_width());
    const int first = spec.first_width;
    backend.attend(scene.cache(), scene.segments(),
                   {queries.columns(0, first),
                    first < width ? queries.columns(first, width - first) : Tensor()},
                   out);
    return make.outcome(out);
  };
}

struct Windowed {
  int content;
  int rotary;
  int heads;
  int window;
  int ratio = 0;  // 0: no entries.
  int top_k = 0;
  bool bidirectional = false;
};

Case attend_windowed(CacheFormat format, const Windowed& shape,
                     const std::vector<Sequence>& sequences) {
  return [=](Backend& backend) {
    Operands make(backend);
    const auto scene_of = [&](int ratio, int window) {
      return make_scene(backend, make,
                        {RecordSpec::Kind::kShared, format, 1, shape.content, shape.rotary, ratio,
                         window, 4 * kPageTokens, shape.bidirectional},
                        sequences);
    };
    const std::optional<Scene> entries =
        shape.ratio > 0 ? std::optional(scene_of(shape.ratio, 0)) : std::nullopt;
    const Scene scene = scene_of(1, shape.window);
    Queries queries =
        make_queries(make, scene.rows(), shape.heads, shape.content + shape.rotary, 0);
    queries.sinks = make.random(1, 1, shape.heads, kPeakedQueries);
    if (shape.top_k > 0)
      queries.selection = make_selection(make, scene.batch(), shape.top_k, shape.ratio);
    backend.attend_windowed(scene.cache(), entries ? &entries->cache() : nullptr, scene.segments(),
                            queries, queries.first);
    return make.outcome(queries.first);
  };
}

// Windows that are short, full, and across pages, with no entry, the first, and many.
void add_windowed_operations(std::vector<Operation>& operations) {
  const std::vector<Sequence> mixed = {{3, 2},   {0, 1},    {126, 4}, {254, 3},
                                       {900, 1}, {250, 20}, {0, 12}};
  for (const CacheFormat format :
       {CacheFormat::kF32, CacheFormat::kBf16, CacheFormat::kFp8, CacheFormat::kQ8}) {
    const auto add = [&](const char* suffix, double tolerance, int rotary) {
      operations.push_back(
          {concat("attend_windowed ", name_of(format), suffix),
           tolerance,
           {attend_windowed(format, {448, 32 + rotary, 40, 128, 4, 70},
                            {{0, 1}, {400, 1}, {280, 9}}),
            attend_windowed(format, {32, rotary, 3, 128, 128}, mixed),
            attend_windowed(format, {rotary + 2, rotary - 2, 5, 20, 4}, mixed),
            attend_windowed(format, {32, rotary, 2, 128}, mixed),
            attend_windowed(format, {32, rotary, 3, 9, 4, 5}, {{0, 1}, {70, 1}, {2, 12}})}});
      operations.back().attention_tolerance =
          (format == CacheFormat::kQ8 ? 4 : 1) * weight_rounding(format);
      operations.back().needs = optional_operation::kCompress;
      if (format == CacheFormat::kBf16) operations.back().quick_cases = {4};
    };
    add("", kPeakedRounding, format == CacheFormat::kF32 ? 32 : 30);
    if (format != CacheFormat::kF32) add(" in integers", kIntegerRounding, 32);
  }

  // V4.1's ratios, and DSpark's blocks.
  operations.push_back({"attend_windowed low ratios",
                        kPeakedRounding,
                        {attend_windowed(CacheFormat::kF32, {32, 32, 3, 9, 2, 5}, mixed),
                         attend_windowed(CacheFormat::kF32, {32, 32, 3, 9, 1, 70}, mixed)}});
  operations.back().needs = optional_operation::kSelectInLevels;
  const std::vector<Sequence> blocks = {{3, 5}, {0, 5}, {126, 5}, {254, 5}, {900, 3}};
  operations.push_back(
      {"attend_windowed both ways",
       kPeakedRounding,
       {attend_windowed(CacheFormat::kF32, {32, 32, 3, 133, 0, 0, true}, blocks)}});
  operations.back().needs = optional_operation::kBidirectional;
}

Case attend_expanded(const RecordSpec& spec, const MatrixLayout& key_layout, int value_width,
                     const std::vector<Sequence>& sequences) {
  return [=](Backend& backend) {
    Operands make(backend);
    const Scene scene = make_scene(backend, make, spec, sequences);
    MatrixLayout value_layout = key_layout;
    value_layout.rows = value_width;
    const auto key_up = make.matrix(key_layout);
    const auto value_up = make.matrix(value_layout);
    const Queries queries =
        make_queries(make, scene.rows(), key_layout.heads, key_layout.rows, spec.second_width);
    const Tensor out = make.poisoned(scene.rows(), key_layout.heads, value_width);
    backend.attend_expanded(scene.cache(), scene.segments(), queries, *key_up, *value_up, out);
    return make.outcome(out);
  };
}

// With widths that are multiples of 64, x86 attends to all but a float32 cache in integers.
void add_integer_operations(const std::vector<Sequence>& mixed,
                            std::vector<Operation>& operations) {
  using enum RecordSpec::Kind;
  using enum WeightFormat;
  for (const CacheFormat format :
       {CacheFormat::kBf16, CacheFormat::kF16, CacheFormat::kFp8, CacheFormat::kQ8}) {
    const RecordSpec narrow{kLatent, format, 1, 64, 64};
    const RecordSpec wide{kLatent, format, 1, 512, 64};
    const size_t first = operations.size();
    operations.push_back(
        {concat("attend ", name_of(format), " in integers"),
         kIntegerRounding,
         {attend(narrow, 3, {{0, 1}, {70, 1}, {2, 12}}),
          attend(wide, 20, {{0, 1}, {300, 1}, {60, 10}}),
          attend(narrow, 133, {{0, 1}, {1500, 8}, {5, 9}}),
          attend({kKeyValue, format, 3, 64, 64}, 9, mixed),
          attend({kKeyValue, format, 2, 128, 192}, 2, {{0, 1}, {10, 300}, {2000, 2}}),
          attend({kKeyValue, format, 2, 128, 128}, 8, {{0, 1}, {400, 1}, {30, 40}})}});
    operations.push_back(
        {concat("attend sparse ", name_of(format), " in integers"),
         kIntegerRounding,
         {attend(wide, 20, {{0, 1}, {300, 2}, {60, 10}}, 100), attend(narrow, 3, mixed, 65)}});
    operations.back().needs = optional_operation::kSelect;
    operations.push_back({concat("attend_expanded ", name_of(format), " in integers"),
                          kIntegerRounding,
                          {attend_expanded(narrow, {kQ8, 1, 64, 64}, 64, {{0, 1}, {60, 9}}),
                           attend_expanded(wide, {kQ8, 2, 192, 512}, 256, {{0, 1}, {50, 20}}),
                           attend_expanded(narrow, {kQ4, 3, 64, 64}, 128, mixed)}});
    operations.back().needs = optional_operation::kAttendExpanded;
    // These weights are rounded as queries are, and latents as keys: twice the roundings in all.
    operations.push_back({concat("attend_expanded ", name_of(format), " wholly in integers"),
                          std::numbers::sqrt2 * kIntegerRounding,
                          {attend_expanded(narrow, {kBf16, 1, 64, 64}, 64, {{0, 1}, {60, 9}}),
                           attend_expanded(narrow, {kF32, 1, 64, 64}, 64, {{0, 1}, {9, 600}}),
                           attend_expanded(narrow, {kFp8, 3, 128, 64}, 128, {{0, 1}, {200, 20}}),
                           attend_expanded(wide, {kFp8, 2, 64, 512, 32}, 64, {{0, 1}, {50, 20}})}});
    operations.back().needs = optional_operation::kAttendExpanded;
    for (Operation& operation : std::span(operations).subspan(first)) {
      const bool expands = operation.needs == optional_operation::kAttendExpanded;
      operation.attention_tolerance =
          (expands || format == CacheFormat::kQ8 ? 4 : 1) * weight_rounding(format);
      if (operation.needs != optional_operation::kSelect &&
          (format == CacheFormat::kBf16 || (format == CacheFormat::kQ8 && !expands)))
        operation.quick_cases = {0};
    }
    if (format == CacheFormat::kBf16 || format == CacheFormat::kFp8) {  // At MLA's own widths.
      operations[first].quick_gpu_cases = operations[first + 2].quick_gpu_cases = {1};
      operations[first + 1].quick_gpu_cases = {0};
    }
  }
}

}  // namespace

void add_attention_operations(std::vector<Operation>& operations) {
  using enum RecordSpec::Kind;
  // Decode steps and prompt chunks over very unequal prefixes, ending on and around page
  // boundaries.
  const std::vector<Sequence> mixed = {{3, 2},   {0, 1},   {63, 1}, {64, 1},
                                       {700, 1}, {126, 4}, {0, 70}, {119, 9}};
  for (const CacheFormat format : {CacheFormat::kF32, CacheFormat::kBf16, CacheFormat::kF16,
                                   CacheFormat::kFp8, CacheFormat::kQ8}) {
    const size_t first = operations.size();
    const int ragged = format == CacheFormat::kF32 ? 0 : 8;  // Keeps a CPU on its float kernel.
    operations.push_back(
        {concat("attend ", name_of(format)),
         kPeakedRounding,
         {attend({kLatent, format, 1, 512, 64 - ragged}, 20, {{0, 1}, {300, 1}, {60, 10}}),
          attend({kLatent, format, 1, 44, 10}, 3, mixed),
          attend({kLatent, format, 1, 32, 8}, 133, {{0, 1}, {1500, 8}, {5, 9}}),
          attend({kKeyValue, format, 3, 64, 64 - ragged}, 9, mixed),
          attend({kKeyValue, format, 2, 18, 18}, 2, {{0, 1}, {10, 300}, {2000, 2}}),
          attend({kLatent, format, 1, 160, 8}, 3, {{0, 1}, {70, 1}, {2, 12}}),
          attend({kKeyValue, format, 2, 128, 128 - ragged}, 8, {{0, 1}, {400, 1}, {30, 40}})},
         false,
         {5}});

    operations.push_back(
        {concat("attend sparse ", name_of(format)),
         kPeakedRounding,
         {attend({kLatent, format, 1, 512, 64 - ragged}, 20, {{0, 1}, {300, 2}, {60, 10}}, 100),
          attend({kLatent, format, 1, 44, 10}, 3, mixed, 65)}});
    operations.back().needs = optional_operation::kSelect;

    std::vector<Case> expanded = {
        attend_expanded({kLatent, format, 1, 512, 64 - ragged}, {WeightFormat::kQ8, 2, 192, 512},
                        256, {{0, 1}, {50, 20}}),
        attend_expanded({kLatent, format, 1, 32, 8}, {WeightFormat::kF32, 1, 16, 32}, 16,
                        {{0, 1}, {9, 600}}),
        attend_expanded({kLatent, format, 1, 64, 64 - ragged}, {WeightFormat::kFp8, 3, 128, 64},
                        128, {{0, 1}, {200, 20}})};
    for (const WeightFormat weights :
         {WeightFormat::kQ4, WeightFormat::kFp8, WeightFormat::kBf16}) {
      expanded.push_back(
          attend_expanded({kLatent, format, 1, 44, 10}, {weights, 3, 21, 44}, 27, mixed));
    }
    operations.push_back(
        {concat("attend_expanded ", name_of(format)), kPeakedRounding, std::move(expanded)});
    operations.back().needs = optional_operation::kAttendExpanded;
    for (Operation& operation : std::span(operations).subspan(first))
      operation.attention_tolerance = weight_rounding(format);
    // A sum in another order can round an expanded key's element the other way. One step of it,
    // times a peaked query's, moves a score by up to three times the weights' rounding.
    if (format != CacheFormat::kF32)
      operations.back().attention_tolerance = 4 * weight_rounding(format);
    if (format == CacheFormat::kBf16) {  // GQA's usual width, and DeepSeek's prompts.
      operations[first].quick_gpu_cases = {6};
      operations.back().quick_gpu_cases = {2};
    }
  }

  // Over many keys, so that no score is near zero, where a relative error would say nothing.
  const std::vector<Sequence> deep = {{0, 1}, {300, 2}, {60, 10}};
  operations.push_back({"attend with statistics",
                        kPeakedRounding,
                        {attend({kLatent, CacheFormat::kF32, 1, 44, 10}, 3, deep, 0, true),
                         attend({kLatent, CacheFormat::kBf16, 1, 160, 8}, 5, deep, 50, true),
                         attend({kKeyValue, CacheFormat::kBf16, 2, 64, 64}, 6, deep, 0, true)}});
  operations.back().attention_tolerance = weight_rounding(CacheFormat::kBf16);
  operations.back().needs = optional_operation::kSelect;

  using enum RopeLayout;
  constexpr CacheFormat kExact = CacheFormat::kF32;
  operations.push_back({"rotate_and_cache",
                        kPeakedRounding,
                        {rotate_and_cache({kLatent, kExact, 1, 44, 10}, 44, 44, kInterleaved),
                         rotate_and_cache({kLatent, kExact, 1, 140, 24}, 164, 140, kInterleaved),
                         rotate_and_cache({kKeyValue, kExact, 2, 72, 72}, 72, 0, kHalfSplit),
                         rotate_and_cache({kKeyValue, kExact, 3, 18, 18}, 0, 0, kHalfSplit)}});
  operations.back().quick_gpu_cases = {2};

  add_integer_operations(mixed, operations);
  add_windowed_operations(operations);
}

}  // namespace abyssal::check
