#include "load/stop_tokens.h"

#include "tiny_engine.h"

namespace abyssal {
namespace {

constexpr const char* kTokenizerJson = R"({"added_tokens": [{"id": 3, "content": "<s>"},
  {"content": "<end>", "special": true, "id": 4}], "model": {"vocab": {"a": 5, "id": 6}}})";

std::optional<Token> eos_among(const std::map<std::string, std::string>& files) {
  const TemporaryFolder folder;
  for (const auto& [name, text] : files) folder.write(name, text);
  return tokenizer_eos(folder.path());
}

std::optional<Token> eos_by(const std::string& config) {
  return eos_among({{"tokenizer_config.json", config}, {"tokenizer.json", kTokenizerJson}});
}

TEST(StopTokens, TheTokenizersIsFoundInEveryLayout) {
  EXPECT_EQ(eos_by(R"({"eos_token": "<end>"})"), 4);
  EXPECT_EQ(eos_by("\xEF\xBB\xBF{\"eos_token\": {\"content\": \"<s>\"}}\r\n"), 3);
  EXPECT_EQ(eos_by(R"({"eos_token": "id", "a": [Infinity, -Infinity, NaN]})"), 6);
  EXPECT_EQ(eos_by(R"({"eos_token": "<x>", "added_tokens_decoder": {"9": {"content": "<x>"}}})"),
            9);
  EXPECT_EQ(eos_by(R"({"eos_token": "a", "added_tokens_decoder": {"9": {"content": "a"}}})"), 5);
  EXPECT_EQ(eos_among({{"special_tokens_map.json", R"({"eos_token": "<end>"})"},
                       {"tokenizer_config.json", R"({"eos_token": "<s>"})"},
                       {"tokenizer.json", kTokenizerJson}}),
            4);
  for (const char* config : {"{}", R"({"eos_token": null})", R"({"eos_token": "b"})"})
    EXPECT_EQ(eos_by(config), std::nullopt);
  EXPECT_EQ(eos_among({}), std::nullopt);
}

TEST(StopTokens, ADamagedFileIsNamed) {
  EXPECT_TRUE(fails_with("tokenizer_config.json' is not valid", [] { eos_by("{"); }));
  for (const std::string& text : {std::string("{\"a\""), std::string(100, '[')}) {
    EXPECT_TRUE(fails_with("tokenizer.json' ", [&] {
      eos_among({{"tokenizer_config.json", R"({"eos_token": "a"})"}, {"tokenizer.json", text}});
    }));
  }
}

TEST(StopTokens, AnEngineStopsAtTheTokenizers) {
  const TinyCheckpoint model;
  std::ofstream(model.path() / "tokenizer_config.json") << R"({"eos_token": "<end>"})";
  std::ofstream(model.path() / "tokenizer.json") << kTokenizerJson;
  Engine engine = model.load(serving(2, 64));
  Request request = request_for({1, 2}, 3);
  request.sampling.logit_bias = {{4, 1e4}};
  EXPECT_EQ(engine.generate({request})[0].token_ids, std::vector<Token>(3, 4));
  request.ignore_eos = false;
  EXPECT_EQ(engine.generate({request})[0].token_ids, std::vector<Token>{4});
}

}  // namespace
}  // namespace abyssal
