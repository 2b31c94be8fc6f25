#include "weights/converted.h"

#include "core/error.h"
#include "formats/names.h"
#include "weights/checksums.h"

namespace abyssal {
namespace {

// It covers the panel layout, and the names and stacking order in the table of weights. A file may
// lack the draft layer.
constexpr const char* kFormatVersion = "2";
constexpr const char* kVersionWithoutChecksums = "1";

// Such as "q4", or "fp8/128" with the scale group.
std::string format_tag(WeightFormat format, int scale_group) {
  const bool grouped = format == WeightFormat::kFp8 || has_block_groups(format);
  return grouped ? concat(name_of(format), '/', scale_group) : std::string(name_of(format));
}

void add_tagged(WeightPlan& plan, WeightSpec spec, const Safetensors& file) {
  const std::string tag = file.metadata(spec.name);
  if (spec.role == Role::kLookup) {
    if (const auto type = RowType::named(tag, spec.columns))
      return plan.add(std::move(spec), WeightFormat::kF32, kMaxScaleGroup, type);
  } else if (const auto format = weight_format_named(tag.substr(0, tag.find('/')))) {
    const bool in_blocks = has_block_groups(*format);
    for (int group = in_blocks ? kMaxBlockGroup : kMaxScaleGroup;
         group >= (in_blocks ? kBlockColumns : 1); group /= 2) {
      if (tag == format_tag(*format, group)) return plan.add(std::move(spec), *format, group);
    }
  }
  fail(file.file().name(), " gives ", quote(spec.name), " the unknown format ", quote(tag));
}

// Of the matrix that the bytes hold. Padding would hide a small difference in the byte count.
std::string shape_tag(const WeightSpec& spec) {
  return concat(spec.heads, 'x', spec.rows, 'x', spec.columns);
}

}  // namespace

int64_t checksums_bytes(const WeightPlan& plan) {
  int64_t pieces = 0;
  for (const PlannedWeight& weight : plan.weights) pieces += pieces_in(weight.bytes());
  return checksums_bytes(pieces);
}

bool has_checksums(const Safetensors& file) {
  // The version is one byte, which may be the damaged one.
  return file.metadata("format_version") != kVersionWithoutChecksums ||
         file.tensors().contains(kChecksumsTensor);
}

std::string converted_header(const WeightPlan& plan) {
  const int64_t first = checksums_bytes(plan);
  std::map<std::string, TensorEntry> tensors = {{kChecksumsTensor, {"U8", {first}, 0, first}}};
  std::map<std::string, std::string> metadata = {{"format_version", kFormatVersion},
                                                 {"weights", plan.label}};
  for (const PlannedWeight& weight : plan.weights) {
    const std::string& name = weight.spec.name;
    tensors[name] = {"U8", {weight.bytes()}, first + weight.offset, weight.bytes()};
    metadata[name] = weight.row_type ? std::string(weight.row_type->name())
                                     : format_tag(weight.layout.format, weight.layout.scale_group);
    metadata[name + ":shape"] = shape_tag(weight.spec);
  }
  return safetensors_header(tensors, metadata);
}

WeightPlan read_converted_plan(const Safetensors& file, std::vector<WeightSpec> table) {
  const std::string origin = file.file().name();
  const std::string version = file.metadata("format_version");
  require(version == kFormatVersion || version == kVersionWithoutChecksums, origin,
          " has format version ", quote(version), ", but this release reads versions up to ",
          kFormatVersion, ": upgrade abyssal, or convert the model again");
  WeightPlan plan;
  plan.label = file.metadata("weights");
  require(weight_format_named(plan.label).has_value(), origin, " has the unknown weights ",
          quote(plan.label));
  const auto is_apart = [&](const WeightSpec& spec) {
    return file.tensors().contains(part_name(spec.name, 0));
  };
  for (WeightSpec& spec : with_parts_apart(std::move(table), is_apart)) {
    const TensorEntry& entry = file.tensor(spec.name);
    const std::string shape = file.metadata(spec.name + ":shape");
    require(shape == shape_tag(spec), "tensor ", quote(spec.name), " in ", origin, " has shape ",
            quote(shape), ", but the config implies ", shape_tag(spec));
    add_tagged(plan, std::move(spec), file);
    PlannedWeight& weight = plan.weights.back();
    require(entry.bytes == weight.bytes() && entry.offset % 64 == 0, "tensor ",
            quote(weight.spec.name), " in ", origin,
            " has the wrong size or alignment for its format");
    weight.shard.whole_offset = entry.offset;
  }
  return plan;
}

}  // namespace abyssal
