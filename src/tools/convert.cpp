#include "abyssal/convert.h"

#include <array>

#include "checkpoint/gguf/side_files.h"
#include "checkpoint/small_file.h"
#include "core/error.h"
#include "load/model_files.h"
#include "weights/converter.h"

namespace abyssal {

void convert(const ModelSource& model, const std::filesystem::path& out, const Options& options,
             const Progress& progress) {
  const Settings settings(options, Seat());
  const ModelFiles files(model, settings, ModelFiles::Need::kWeights);
  if (files.converted)
    fail(files.converted->file().name(), " is converted already: convert the original model");

  constexpr std::array kSideFiles = {"generation_config.json", "tokenizer.json",
                                     "tokenizer_config.json",  "special_tokens_map.json",
                                     "tiktoken.model",         "chat_template.jinja",
                                     "chat_template.json",     "LICENSE"};
  std::map<std::string, std::string> side_files = {{"config.json", files.config_text}};
  for (const char* name : kSideFiles) {
    if (files.folder && is_present(*files.folder / name))
      side_files[name] = read_small_file(File(*files.folder / name));
  }
  if (files.archive != nullptr) {
    side_files.merge(gguf::tokenizer_files(*files.archive));
    side_files["generation_config.json"] = gguf::generation_config_file(*files.archive);
  }
  write_converted(out, files.weights, *files.source, side_files, settings.threads, progress);
}

}  // namespace abyssal
