#include "weights/weight_plan.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "formats/names.h"

namespace abyssal {
namespace {

// Only float32 holds any mix of formats exactly.
Encoding published_encoding(const WeightSpec& spec, WeightSource& source) {
  std::optional<Encoding> common;
  bool in_blocks = false;
  for (const Part& part : spec.parts) {
    const std::unique_ptr<TensorReader> reader = source.open(part, spec.role);
    const Encoding encoding = reader->encoding();
    in_blocks = reader->has_blocks();
    common = !common || common->format == encoding.format ? encoding : Encoding{};
  }
  // Transposed, integers' scales would run the wrong way.
  if (!spec.slice.transposed || !is_integer(common->format)) return *common;
  return {in_blocks ? WeightFormat::kQ8T : WeightFormat::kF32};
}

bool mixes_integers(const WeightSpec& spec, WeightSource& source) {
  std::vector<Encoding> all;
  all.reserve(spec.parts.size());
  for (const Part& part : spec.parts) all.push_back(source.open(part, spec.role)->encoding());
  return std::ranges::any_of(all, is_integer, &Encoding::format) &&
         std::ranges::count(all, all[0]) < std::ssize(all);
}

// The weights that every token leans on and that cost little keep more bits than were asked for.
WeightFormat choose_format(const WeightSpec& spec, WeightFormat published, WeightFormat wanted) {
  const Role role = spec.role;
  if (wanted == WeightFormat::kF32) return wanted;
  if (role == Role::kRouter) return is_rounded_to(published) ? published : WeightFormat::kF32;
  const bool is_narrow =
      published == WeightFormat::kQ4 || (published == WeightFormat::kMxfp4 && spec.keeps_fp4);
  if (is_narrow && has_scales(wanted)) return published;
  const bool is_delicate = role == Role::kEmbedding || role == Role::kIndexer ||
                           role == Role::kCompressor || role == Role::kDraftJoin;
  if (wanted == WeightFormat::kFp8 && (is_delicate || role == Role::kHead)) {
    return published == WeightFormat::kF32 || !is_rounded_to(published) ? WeightFormat::kBf16
                                                                        : published;
  }
  if (wanted == WeightFormat::kQ4 && (is_delicate || role == Role::kPerHead))
    return WeightFormat::kQ8;
  return wanted;
}

// The longest run of a packed row that never crosses from one published FP8 block into another.
int scale_group_for(const WeightSpec& spec, const Encoding& published) {
  if (published.format != WeightFormat::kFp8) return kMaxScaleGroup;
  const HeadSlice& slice = spec.slice;
  const int run = slice.transposed
                      ? std::gcd(published.block_rows, std::gcd(slice.stride, slice.offset))
                      : published.block_columns;
  return std::gcd(run, kMaxScaleGroup);
}

// Only where it all gets rounded to integers anew.
bool worth_balancing(const WeightSpec& spec, WeightSource& source,
                     std::optional<WeightFormat> wanted) {
  return wanted && is_integer(*wanted) &&
         std::ranges::none_of(spec.balanced, [&](const Part& part) {
           return is_integer(source.open(part, Role::kAttention)->encoding().format);
         });
}

}  // namespace

int64_t WeightPlan::table_bytes() const {
  int64_t total = 0;
  for (const PlannedWeight& weight : weights) total += weight.row_type ? weight.bytes() : 0;
  return total;
}

void WeightPlan::add(WeightSpec spec, WeightFormat format, int scale_group,
                     std::optional<RowType> row_type) {
  const MatrixLayout layout{format, spec.heads, spec.rows, spec.columns, scale_group};
  ShardSlice everything{layout, {}};
  for (const Part& part : spec.parts) everything.rows.push_back({0, part.rows});
  weights.push_back(
      {std::move(spec), layout, bytes, std::move(everything), Residence::kHost, row_type});
  bytes += weights.back().bytes();
}

void WeightPlan::widen(WeightFormat format) {
  bytes = 0;
  for (PlannedWeight& weight : weights) {
    if (weight.layout.format == format) weight.layout.format = WeightFormat::kF32;
    bytes += weight.bytes();
  }
}

std::string part_name(const std::string& name, int part) {
  return name + "." + std::to_string(part);
}

std::vector<WeightSpec> with_parts_apart(std::vector<WeightSpec> table,
                                         const std::function<bool(const WeightSpec&)>& is_apart) {
  std::vector<WeightSpec> weights;
  for (WeightSpec& spec : table) {
    if (spec.parts.size() == 1 || spec.role == Role::kVector || !is_apart(spec)) {
      weights.push_back(std::move(spec));
      continue;
    }
    for (int index = 0; const Part& part : spec.parts) {
      WeightSpec& own = weights.emplace_back(spec);
      own.name = part_name(spec.name, index++);
      own.rows = part.rows;
      own.parts = {part};
    }
  }
  return weights;
}

WeightPlan plan_weights(std::vector<WeightSpec> table, WeightSource& source,
                        std::optional<WeightFormat> wanted) {
  WeightPlan plan;
  std::map<WeightFormat, int64_t> elements;
  const auto is_apart = [&](const WeightSpec& spec) { return mixes_integers(spec, source); };
  for (WeightSpec& spec : with_parts_apart(std::move(table), is_apart)) {
    if (spec.role == Role::kLookup) {
      const RowType type = source.open_rows(spec.parts[0])->type();
      plan.add(std::move(spec), WeightFormat::kF32, kMaxScaleGroup, type);
      continue;
    }
    const Encoding published = published_encoding(spec, source);
    WeightFormat format =
        wanted ? choose_format(spec, published.format, *wanted) : published.format;
    if (spec.role == Role::kVector) format = WeightFormat::kF32;
    const int scale_group = format == WeightFormat::kFp8 ? scale_group_for(spec, published)
                            : has_block_groups(format)   ? published.block_columns
                                                         : kMaxScaleGroup;
    if (!worth_balancing(spec, source, wanted)) spec.balanced.clear();
    elements[format] += spec.elements();
    plan.add(std::move(spec), format, scale_group);
  }
  const auto commonest =
      std::ranges::max_element(elements, {}, [](const auto& entry) { return entry.second; });
  plan.label = name_of(wanted.value_or(commonest->first));
  return plan;
}

}  // namespace abyssal
