#include "load/agreement.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "abyssal/info.h"
#include "core/checksum.h"
#include "core/error.h"

namespace abyssal {
namespace {

std::string config_digest(const ModelFiles& files) {
  std::string text = files.config_text;
  // Line endings and a byte order mark make no other model.
  std::erase_if(text, [](unsigned char c) { return c <= ' ' || c >= 0x80; });
  return concat(std::hex, checksum(text));
}

// Models of one shape, such as V3 and R1, differ only in their values. This reads the start of each
// weight, and so is no check against damage.
std::string weights_digest(const ModelFiles& files) {
  uint64_t digest = 0;
  for (const PlannedWeight& weight : files.weights.weights) {
    const WeightSpec& spec = weight.spec;
    if (spec.draft || spec.expert > 0 || weight.row_type) continue;
    std::vector<float> start(std::max(spec.parts[0].columns, 16));
    std::vector<float> scales(start.size());
    if (files.converted) {
      files.converted->file().read(weight.shard.whole_offset,
                                   std::as_writable_bytes(std::span(start).first(16)));
    } else {
      ReadBuffer buffer;
      files.source->open(spec.parts[0], spec.role)->read(buffer, 0, 1, start.data(), scales.data());
    }
    digest = checksum(std::as_bytes(std::span(start)), digest);
  }
  return concat(std::hex, digest);
}

template <typename T>
std::string as_typed(const T& value) {
  return concat(value);
}
std::string as_typed(bool value) { return value ? "on" : "off"; }
template <typename T>
std::string as_typed(const std::optional<T>& value) {
  return value ? concat(*value) : "auto";
}

}  // namespace

void require_agreement(ProcessGroup& group, const ModelFiles& files, const Settings& settings,
                       const Capabilities& device) {
  const StaticShapes& shapes = device.static_shapes;
  using Facts = std::vector<std::pair<std::string, std::string>>;
  Facts own = {{"the version of abyssal", version()},
               {"the model's config, by its digest", config_digest(files)},
               {"weights", files.weights.label + (files.converted ? ", converted" : "")},
               {"the model's weights, by their digest", weights_digest(files)},
               {"the kernels, which device and ABYSSAL_ISA set", device.name},
               {"row_buckets", nlohmann::json(shapes.rows).dump()},
               {"warm_up", as_typed(shapes.warm_up)}};
  for_each_option([&](const char* name, auto field, Across across) {
    if (across == Across::kSame) own.emplace_back(name, as_typed(settings.given.*field));
  });
  const std::vector<std::string> all = group.exchange(
      nlohmann::json(own).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  const Facts leaders = nlohmann::json::parse(all[0]);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    const Facts theirs = nlohmann::json::parse(all[rank]);
    const auto [ours, other] = std::ranges::mismatch(leaders, theirs);
    if (ours == leaders.end() || other == theirs.end()) continue;
    fail("the ranks disagree on ", ours->first, ": rank 0 has ", quote(ours->second), " and rank ",
         rank, " has ", quote(other->second));
  }
}

int least_of_all(ProcessGroup& group, int value) {
  for (const std::string& text : group.exchange(concat(value)))
    value = std::min(value, std::stoi(text));
  return value;
}

}  // namespace abyssal
