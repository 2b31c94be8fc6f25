#include "load/stop_tokens.h"

#include <charconv>

#include "checkpoint/json.h"
#include "checkpoint/small_file.h"
#include "core/error.h"

namespace abyssal {
namespace {

using Json = nlohmann::json;

// Finds a token's id among the `added_tokens` of tokenizer.json, or in `model.vocab`. The first
// are a few kilobytes at the start of many megabytes, so it stops at the answer.
class IdFinder final : public nlohmann::json_sax<Json> {
 public:
  IdFinder(const std::string& token, const File& file) : token_(token), file_(file) {}

  std::optional<Token> found() const { return found_; }

  bool number_unsigned(uint64_t value) override {
    if (value > INT32_MAX) return true;
    if (is_at("added_tokens", "", "id")) added_id_ = static_cast<Token>(value);
    if (is_at("model", "vocab", token_)) found_ = static_cast<Token>(value);
    return !found_;
  }
  bool string(std::string& value) override {
    if (is_at("added_tokens", "", "content")) is_wanted_ = value == token_;
    return true;
  }
  bool end_object() override {
    if (is_wanted_ && path_.size() == 3) found_ = added_id_;
    return end_array() && !found_;
  }

  bool key(std::string& name) override {
    path_.back() = name;
    return true;
  }
  bool start_array(size_t /*size*/) override {
    path_.emplace_back();
    require(path_.size() <= kMaxJsonDepth, file_.name(), " nests more than ", kMaxJsonDepth,
            " levels deep");
    return true;
  }
  bool end_array() override {
    path_.pop_back();
    return true;
  }
  bool start_object(size_t size) override { return start_array(size); }
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }
  bool parse_error(size_t /*at*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    fail_as_invalid_json(file_.name(), error);
  }

 private:
  // An array's elements have the key "".
  bool is_at(std::string_view first, std::string_view second, std::string_view third) const {
    return path_.size() == 3 && path_[0] == first && path_[1] == second && path_[2] == third;
  }

  const std::string& token_;
  const File& file_;
  std::vector<std::string> path_;
  std::optional<Token> added_id_;
  bool is_wanted_ = false;
  std::optional<Token> found_;
};

Json read_object_if_present(const std::filesystem::path& path) {
  if (!is_present(path)) return Json::object();
  const File file(path);
  std::string text = read_small_file(file);
  // Python writes these numbers, which JSON lacks, for such as `model_max_length`.
  for (const std::string_view word : {"Infinity", "NaN"}) {
    for (size_t at = 0; (at = text.find(word, at)) != std::string::npos;)
      text.replace(at, word.size(), word.size(), '1');
  }
  return parse_json_object(text, file.name());
}

// A token is its text, or an object that has it.
std::string content_of(const Json& token) {
  const Json& content = token.contains("content") ? token["content"] : token;
  return content.is_string() ? content.get<std::string>() : "";
}

}  // namespace

std::optional<Token> tokenizer_eos(const std::filesystem::path& folder) {
  Json config = read_object_if_present(folder / "tokenizer_config.json");
  if (!config.contains("added_tokens_decoder"))  // The older layout.
    config.update(read_object_if_present(folder / "special_tokens_map.json"));
  const std::string token = content_of(config["eos_token"]);
  if (token.empty()) return {};

  if (is_present(folder / "tokenizer.json")) {
    const File file(folder / "tokenizer.json");
    IdFinder finder(token, file);
    Json::sax_parse(read_small_file(file), &finder);
    if (finder.found()) return finder.found();
  }
  for (const auto& [key, added] : config["added_tokens_decoder"].items()) {
    Token id = -1;
    std::from_chars(key.data(), key.data() + key.size(), id);
    if (id >= 0 && content_of(added) == token) return id;
  }
  return {};
}

}  // namespace abyssal
