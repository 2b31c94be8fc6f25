// What test_arm.py needs of the library, since an emulated Python would be slow to build for.
//
//   logits MODEL CHUNK TOKEN...    exact mode's, as float32 bytes
//   generate MODEL COUNT TOKEN...  in q4 with drafts: how many stood, and the tokens
//   convert MODEL FOLDER           to q4
//
// The first two write the name of the kernels to standard error.
#include <abyssal/abyssal.h>

#include <iostream>

int main(int count, char** arguments) {
  const std::string command = arguments[1];
  abyssal::Options options;
  options.weights = "q4";
  options.threads = 2;
  options.max_context = 2048;
  if (command == "convert") {
    abyssal::convert(arguments[2], arguments[3], options);
    return 0;
  }

  abyssal::Request request;
  for (int i = 4; i < count; ++i) request.prompt.push_back(std::stoi(arguments[i]));
  if (command == "logits") {
    options.weights = options.cache = "f32";
    options.prefill_chunk = std::stoi(arguments[3]);
  } else {
    options.cache = "q8";
    options.draft_tokens = 2;
    request.max_tokens = std::stoi(arguments[3]);
    request.sampling.temperature = 0;
  }
  abyssal::Engine engine(arguments[2], options);
  std::cerr << engine.info().kernels;
  if (command == "logits") {
    const std::vector<float> logits = engine.logits(request.prompt);
    std::cout.write(reinterpret_cast<const char*>(logits.data()), 4 * std::ssize(logits));
    return 0;
  }
  const abyssal::Completion completion = engine.generate({request})[0];
  std::cout << completion.drafts.at(0).accepted;
  for (const abyssal::Token token : completion.token_ids) std::cout << ' ' << token;
}
