#include "checkpoint/gguf/release.h"

#include <algorithm>
#include <cctype>

#include "checkpoint/json.h"

namespace abyssal::gguf {
namespace {

enum class Family : uint8_t {
  kOther,
  kDeepseekV2,
  kDeepseekV3,
  kDeepseekV32,
  kDeepseekV4,
  kKimi,
  kGlm,
  kYoutu
};
using enum Family;

constexpr int kUsualBetaFast = 32;

struct Release {
  Family family;
  std::string_view words;  // In the model's name. Empty: any that no other row fits.
  double temperature;
  double top_p;
  std::optional<int> beta_fast = kUsualBetaFast;
  int top_k = 0;
  double repetition_penalty = 1;
};

// From each model's card, or its generation_config.json and config.json. The first match counts.
constexpr Release kReleases[] = {
    {kDeepseekV2, "", 0.3, 0.95},
    {kDeepseekV3, "r1", 0.6, 0.95},
    {kDeepseekV3, "v3 0324", 0.3, 1},
    {kDeepseekV3, "v3.2 exp", 0.6, 0.95},
    {kDeepseekV3, "v3.2", 1, 0.95},  // In a file without its indexer.
    {kDeepseekV3, "", 0.6, 0.95},
    {kDeepseekV32, "v3.2 exp", 0.6, 0.95},
    {kDeepseekV32, "", 1, 0.95},
    {kDeepseekV4, "", 1, 1},
    {kKimi, "k2.5", 1, 0.95},
    {kKimi, "k2.6", 1, 0.95},
    {kKimi, "k2 thinking", 1, 1, 1},
    {kKimi, "k2 instruct", 0.6, 1, 1},
    {kKimi, "k2 0905", 0.6, 1, 1},
    {kKimi, "", 0.6, 1, std::nullopt},
    {kGlm, "", 1, 0.95},
    {kYoutu, "", 1, 0.95, kUsualBetaFast, 20, 1.05},
    {kOther, "deepseek r1", 0.6, 0.95},  // The distils.
    {kOther, "qwen3", 0.6, 0.95, kUsualBetaFast, 20},
};

Family family_of(const Fields& keys) {
  const std::string architecture = keys.text("general.architecture");
  const std::string splitting = keys.text("tokenizer.ggml.pre", "");
  if (architecture == "deepseek4" || architecture == "deepseek41") return kDeepseekV4;
  if (!keys.has(architecture + ".attention.kv_lora_rank")) return kOther;
  if (splitting == "deepseek-llm") return kDeepseekV2;
  if (splitting == "deepseek-v3") return architecture == "deepseek32" ? kDeepseekV32 : kDeepseekV3;
  if (splitting == "glm4" || splitting == "glm5") return kGlm;
  if (splitting == "youtu") return kYoutu;
  // Moonlight has K2's tokenizer, but no YaRN.
  const bool like_kimi =
      splitting == "kimi-k2" || keys.number(architecture + ".expert_count", 0, INT32_MAX, 0) == 384;
  return like_kimi && keys.has(architecture + ".rope.scaling.factor") ? kKimi : kOther;
}

// "Kimi-K2.5.Q4_0" gives " kimi k2.5 q4 0 ".
std::string words_of(const std::string& name) {
  const auto is_digit = [&](size_t at) { return name[at] >= '0' && name[at] <= '9'; };
  std::string words = " ";
  for (size_t at = 0; at < name.size(); ++at) {
    const auto c = static_cast<unsigned char>(name[at]);
    const bool kept =
        std::isalnum(c) || (c == '.' && at > 0 && is_digit(at - 1) && is_digit(at + 1));
    words += kept ? static_cast<char>(std::tolower(c)) : ' ';
  }
  return words + ' ';
}

bool has_words(const std::string& name, std::string_view words) {
  return words_of(name).find(' ' + std::string(words) + ' ') != std::string::npos;
}

// Converters name a model after its folder, which may be a hash, so several names get a try.
std::vector<std::string> names_of(const Archive& archive) {
  const Fields keys(archive.keys(), archive.name());
  return {keys.text("general.name", ""), keys.text("general.base_model.0.name", ""),
          archive.files().front().path().filename().string()};
}

const Release* release_of(const Archive& archive) {
  const Family family = family_of(Fields(archive.keys(), archive.name()));
  for (const std::string& name : names_of(archive)) {
    for (const Release& release : kReleases) {
      if (release.family == family && !release.words.empty() && has_words(name, release.words))
        return &release;
    }
  }
  for (const Release& release : kReleases) {
    if (release.family == family && release.words.empty()) return &release;
  }
  return nullptr;
}

}  // namespace

bool is_named(const Archive& archive, std::string_view words) {
  return std::ranges::any_of(names_of(archive),
                             [&](const std::string& name) { return has_words(name, words); });
}

nlohmann::json advised_sampling(const Archive& archive) {
  const Release* release = release_of(archive);
  if (release == nullptr) return nlohmann::json::object();
  nlohmann::json advice = {{"temperature", release->temperature}};
  if (release->top_p < 1) advice["top_p"] = release->top_p;
  if (release->top_k > 0) advice["top_k"] = release->top_k;
  if (release->repetition_penalty != 1) advice["repetition_penalty"] = release->repetition_penalty;
  return advice;
}

std::optional<int> published_beta_fast(const Archive& archive) {
  const Fields keys(archive.keys(), archive.name());
  if (family_of(keys) != kKimi) return kUsualBetaFast;
  // K2.5 brought the usual value. By then the factor had risen to 64, and the epsilon to 1e-5.
  const std::string prefix = keys.text("general.architecture") + ".";
  if (keys.number(prefix + "rope.scaling.factor", 0, 1e15) == 32 ||
      keys.number(prefix + "attention.layer_norm_rms_epsilon", 0, 1e15) < 5e-6) {
    return 1;
  }
  return release_of(archive)->beta_fast;
}

}  // namespace abyssal::gguf
