// The input is a config.json. One that is accepted must plan and, if it is small, run.
#include <fstream>

#include "abyssal/abyssal.h"
#include "checkpoint/random_source.h"
#include "fuzz.h"
#include "load/devices.h"
#include "model/decoder.h"
#include "model/weight_table.h"

namespace abyssal::fuzz {
namespace {

void run_random_model(const ModelConfig& config, const Options& options,
                      std::optional<WeightFormat> format) {
  RandomSource source(config.storage, config.layers());
  const WeightStore weights(plan_weights(weight_table(config), source, format), source);
  const auto backend = make_backend(Settings(options));
  Decoder decoder(config, weights, {*backend}, format ? CacheFormat::kQ8 : CacheFormat::kBf16,
                  {12, 1, 1});
  const std::vector<PageId> pages = {0};
  Batch batch;
  batch.append(std::vector<Token>(11), 0, pages, pages);
  batch.append(std::vector<Token>(1), 11, pages, pages);
  batch.output_rows = {10, 11};
  decoder.prepare(batch);
  decoder.logits(decoder.forward());
  if (DraftLayer* layer = decoder.draft_layer()) {
    layer->prepare(batch, std::vector<int32_t>(batch.rows()));
    layer->forward();
  }
}

void try_config(const std::string& text) {
  std::ofstream(scratch_folder() / "config.json", std::ios::binary) << text;
  std::ofstream(scratch_folder() / "generation_config.json", std::ios::binary) << text;
  Options options;
  options.threads = 1;
  if (const ModelInfo info = describe(scratch_folder(), options); info.memory.weights < 1 << 20) {
    ModelConfig config = parse_config(text, "input");
    config.draft_layer = info.draft_tokens > 0;
    run_random_model(config, options,
                     text.size() % 2 == 0 ? std::optional(WeightFormat::kQ4) : std::nullopt);
  }
  ++accepted();
}

}  // namespace

std::vector<std::string> seeds() { return tiny_configs(); }

}  // namespace abyssal::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    abyssal::fuzz::try_config({data, data + size});
  } catch (const abyssal::Error&) {  // A refusal is a right answer.
  }
  return 0;
}
