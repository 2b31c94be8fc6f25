// Continues a prompt of token ids, printing each new one as it comes.
#include <abyssal/abyssal.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: generate MODEL_FOLDER TOKEN_ID...\n";
    return 2;
  }
  try {
    abyssal::Request request;
    for (int i = 2; i < argc; ++i) request.prompt.push_back(std::stoi(argv[i]));
    request.max_tokens = 16;
    request.sampling.temperature = 0;

    abyssal::Engine engine(argv[1]);
    engine.submit(request);
    while (!engine.idle()) {
      for (const abyssal::Event& event : engine.step()) {
        if (!event.token) throw abyssal::Error(event.error);
        const bool is_last = event.finish_reason != abyssal::FinishReason::kNone;
        std::cout << *event.token << (is_last ? '\n' : ' ') << std::flush;
      }
    }
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
