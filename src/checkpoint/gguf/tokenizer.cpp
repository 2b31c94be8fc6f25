#include <algorithm>
#include <unordered_set>

#include "checkpoint/gguf/side_files.h"
#include "checkpoint/gguf/splitting.h"
#include "checkpoint/gguf/v41_layout.h"
#include "checkpoint/json.h"
#include "checkpoint/small_file.h"

namespace abyssal::gguf {
namespace {

using Json = nlohmann::json;

enum TokenKind : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused };

constexpr const char* kSpace = "\u2581";  // As SentencePiece spells it.
constexpr size_t kLongestPiece = 256;     // Longer ones get no merges, which cost a length squared.

// GGUF has room for one end of text, and many models have more.
constexpr std::string_view kEndings[] = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>",           "<|eot_id|>",
    "<|eom_id|>",    "<|user|>",        "<|observation|>",      "[EOS]",
    "[EOT]",         "<|EOT|>",         "<｜end▁of▁sentence｜>"};

// The tags around reasoning and tool calls are part of a reply's text, but llama.cpp's converter
// marks them as control tokens whenever they look like one.
bool is_markup(const std::string& token) {
  constexpr std::string_view kWords[] = {"think", "tool", "arg_key", "arg_value", "DSML"};
  return std::ranges::any_of(kWords, [&](auto word) { return token.find(word) != token.npos; });
}

struct Vocabulary {
  explicit Vocabulary(const Archive& archive)
      : keys(archive.keys(), archive.name()),
        tokens(keys.texts("tokenizer.ggml.tokens")),
        kinds(keys.integers("tokenizer.ggml.token_type", 0, 255)) {
    kinds.resize(tokens.size(), kNormal);
  }

  // The id of a role such as "bos".
  std::optional<int> id_of(const std::string& role) const {
    const std::string key = "tokenizer.ggml." + role + "_token_id";
    // Some converters write -1, in either type, for a token that is absent.
    const double id = keys.number(key, -1, UINT32_MAX, -1);
    if (id < 0 || id == UINT32_MAX || tokens.empty()) return std::nullopt;
    return keys.integer(key, 0, static_cast<int>(tokens.size()) - 1);
  }

  Fields keys;
  std::vector<std::string> tokens;
  std::vector<int64_t> kinds;
};

Json step(const char* type, Json fields = Json::object()) {
  fields["type"] = type;
  return fields;
}

Json replacing(const char* from, const char* to) {
  return step("Replace", {{"pattern", {{"String", from}}}, {"content", to}});
}

// These two return whether a text starts with BOS, if the file doesn't say.
bool add_byte_level_rules(const Vocabulary& vocabulary, Json& rules) {
  const Fields& keys = vocabulary.keys;
  const std::vector<Splitting> all = splittings();
  std::vector<std::string_view> names;
  std::vector<const Splitting*> owners;
  for (const Splitting& splitting : all) {
    names.insert(names.end(), splitting.names.begin(), splitting.names.end());
    owners.resize(names.size(), &splitting);
  }
  if (keys.text("tokenizer.ggml.pre", "default") == "default") {
    keys.reject("tokenizer.ggml.pre",
                "must say how text is split: make the file again with a newer llama.cpp");
  }
  const Splitting& splitting = *owners[keys.choice("tokenizer.ggml.pre", names)];

  const Json bytes = step(
      "ByteLevel", {{"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}});
  Json steps = Json::array();
  for (const std::string& pattern : splitting.patterns) {
    steps.push_back(step(
        "Split", {{"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}}));
  }
  steps.push_back(bytes);
  if (splitting.composes) rules["normalizer"] = step("NFC");
  rules["pre_tokenizer"] = step("Sequence", {{"pretokenizers", steps}});
  rules["decoder"] = bytes;
  rules["model"]["merges"] = keys.texts("tokenizer.ggml.merges");
  if (rules["model"]["merges"].empty()) {
    keys.reject(
        "tokenizer.ggml.merges",
        "words can't be spelled without merges: make the file again with a newer llama.cpp");
  }
  rules["model"]["ignore_merges"] = splitting.whole_words;
  return splitting.adds_bos;
}

// SentencePiece joins the two neighbours that make the piece with the best score.
Json merges_by_score(const Vocabulary& vocabulary) {
  const std::vector<std::string>& tokens = vocabulary.tokens;
  std::vector<double> scores = vocabulary.keys.numbers("tokenizer.ggml.scores", -1e38, 1e38);
  scores.resize(tokens.size());
  std::multimap<double, std::string_view, std::greater<>> by_score;
  std::unordered_set<std::string_view> ids;
  for (size_t id = 0; id < tokens.size(); ++id) {
    if (vocabulary.kinds[id] != kNormal || tokens[id].size() > kLongestPiece) continue;
    if (ids.insert(tokens[id]).second) by_score.emplace(scores[id], tokens[id]);
  }
  Json merges = Json::array();
  int64_t room = kMaxSmallFileBytes / 4;  // Published vocabularies need a few MiB.
  for (const auto& [score, piece] : by_score) {
    for (size_t cut = 1; cut < piece.size(); ++cut) {
      if (!ids.contains(piece.substr(0, cut)) || !ids.contains(piece.substr(cut))) continue;
      room -= std::ssize(piece) + 8;
      if (room < 0) vocabulary.keys.reject("tokenizer.ggml.tokens", "they have too many merges");
      merges.push_back(Json::array({piece.substr(0, cut), piece.substr(cut)}));
    }
  }
  return merges;
}

bool add_sentencepiece_rules(const Vocabulary& vocabulary, Json& rules) {
  Json spelling = Json::array({replacing(" ", kSpace)});
  Json reading = Json::array({replacing(kSpace, " "), step("ByteFallback"), step("Fuse")});
  if (vocabulary.keys.flag("tokenizer.ggml.add_space_prefix", true)) {
    spelling.push_back(step("Prepend", {{"prepend", kSpace}}));
    reading.push_back(step("Strip", {{"content", " "}, {"start", 1}, {"stop", 0}}));
  }
  rules["normalizer"] = step("Sequence", {{"normalizers", spelling}});
  rules["decoder"] = step("Sequence", {{"decoders", reading}});
  rules["model"]["merges"] = merges_by_score(vocabulary);
  rules["model"]["byte_fallback"] = true;
  return true;
}

// ds4 marks only the special ones among V4.1's added tokens. No merge leads to the others.
void mark_unmerged_as_added(Vocabulary& vocabulary) {
  constexpr size_t kLongestByte = 2;  // As a byte-level vocabulary spells it.
  std::unordered_set<std::string> merged;
  for (std::string& merge : vocabulary.keys.texts("tokenizer.ggml.merges")) {
    std::erase(merge, ' ');
    merged.insert(std::move(merge));
  }
  for (size_t id = 0; id < vocabulary.tokens.size(); ++id) {
    const std::string& token = vocabulary.tokens[id];
    if (vocabulary.kinds[id] == kNormal && token.size() > kLongestByte && !merged.contains(token))
      vocabulary.kinds[id] = kUserDefined;
  }
}

void add_tokens(const Vocabulary& vocabulary, Json& rules) {
  Json& ids = rules["model"]["vocab"] = Json::object();
  Json& added = rules["added_tokens"] = Json::array();
  size_t count = vocabulary.tokens.size();
  while (count > 0 && vocabulary.kinds[count - 1] == kUnused) --count;  // They pad the embedding.
  for (size_t id = 0; id < count; ++id) {
    const std::string& token = vocabulary.tokens[id];
    const int64_t kind = vocabulary.kinds[id];
    if (!ids.emplace(token, id).second || token.empty() || kind < kUnknown || kind > kUserDefined)
      continue;
    added.push_back({{"id", id},
                     {"content", token},
                     {"special", kind != kUserDefined && !is_markup(token)},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"normalized", false}});
  }
}

Json starting_with(const std::string& token, int id) {
  const auto piece = [](const char* kind, const std::string& name) {
    return Json{{kind, {{"id", name}, {"type_id", 0}}}};
  };
  const Json single = Json::array({piece("SpecialToken", token), piece("Sequence", "A")});
  const Json meaning = {
      {"id", token}, {"ids", Json::array({id})}, {"tokens", Json::array({token})}};
  return step("TemplateProcessing",
              {{"single", single},
               {"pair", Json::array({single[0], single[1], piece("Sequence", "B")})},
               {"special_tokens", Json::object({{token, meaning}})}});
}

}  // namespace

std::map<std::string, std::string> tokenizer_files(const Archive& archive) {
  Vocabulary vocabulary(archive);
  const Fields& keys = vocabulary.keys;
  if (vocabulary.tokens.empty()) return {};
  if (is_v41_of_ds4(archive)) mark_unmerged_as_added(vocabulary);

  Json rules = {{"version", "1.0"}, {"model", step("BPE")}};
  const bool usually_bos = keys.choice("tokenizer.ggml.model", {"gpt2", "llama"}) == 0
                               ? add_byte_level_rules(vocabulary, rules)
                               : add_sentencepiece_rules(vocabulary, rules);
  add_tokens(vocabulary, rules);
  const std::optional<int> bos = vocabulary.id_of("bos");
  const bool adds_bos = bos && keys.flag("tokenizer.ggml.add_bos_token", usually_bos);
  if (adds_bos) rules["post_processor"] = starting_with(vocabulary.tokens[*bos], *bos);

  Json config = Json::object();
  for (const std::string role : {"bos", "eos"}) {
    if (const auto id = vocabulary.id_of(role)) config[role + "_token"] = vocabulary.tokens[*id];
  }
  for (const auto& [name, key] : {std::pair{"default", "tokenizer.chat_template"},
                                  {"tool_use", "tokenizer.chat_template.tool_use"}}) {
    std::string source = keys.text(key, "");
    if (source.empty()) break;
    // llama.cpp adds BOS after the template, so some leave it out.
    if (adds_bos && source.find("bos_token") == source.npos &&
        source.find(vocabulary.tokens[*bos]) == source.npos) {
      source.insert(0, "{{ bos_token }}");
    }
    config["chat_template"].push_back({{"name", name}, {"template", source}});
  }
  return {{"tokenizer.json", to_text(rules, -1)}, {"tokenizer_config.json", to_text(config)}};
}

std::vector<int64_t> stop_tokens(const Archive& archive) {
  const Vocabulary vocabulary(archive);
  // The list is ollama's.
  std::vector<int64_t> ids =
      vocabulary.keys.integers("tokenizer.ggml.eos_token_ids", -1, INT32_MAX);
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const auto id = vocabulary.id_of(role)) ids.push_back(*id);
  }
  for (int64_t id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const bool is_added = vocabulary.kinds[id] == kControl || vocabulary.kinds[id] == kUserDefined;
    if (is_added && std::ranges::count(kEndings, vocabulary.tokens[id]) > 0) ids.push_back(id);
  }
  return ids;
}

}  // namespace abyssal::gguf
