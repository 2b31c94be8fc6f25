// What a step takes beside its products and attention.
#include "backend/cuda/kernels/indexer.h"
#include "backend/cuda/kernels/sample.h"
#include "backend/cuda/uploader.h"
#include "bench.h"
#include "core/error.h"
#include "core/random.h"
#include "core/stopwatch.h"

namespace abyssal::bench {
namespace {

template <typename T>
cuda::Memory on_card(const Card& card, const std::vector<T>& values) {
  const int64_t bytes = std::ssize(values) * int64_t{sizeof(T)};
  cuda::Memory memory = cuda::allocate_on(card.stream.device(), bytes);
  card.stream.copy(memory.get(), values.data(), bytes);
  card.stream.synchronize();
  return memory;
}

template <typename T>
T* first_in(const cuda::Memory& memory) {
  return reinterpret_cast<T*>(memory.get());
}

// By the host's clock, since a copy from ordinary memory takes the host's time too.
void time_calls(const Card& card, const std::string& name, int64_t bytes,
                const std::function<void()>& call) {
  const int repeats = card.small ? 1 : 20;
  const auto run = [&] {
    for (int i = 0; i < repeats; ++i) call();
    card.stream.synchronize();
  };
  run();
  card.report(name, seconds_taken(run) / repeats, static_cast<double>(bytes), 0);
}

void time_choices(const Card& card, int rows, int width) {
  std::vector<float> values(int64_t{rows} * width);
  fill_random(1, 10, values.data(), std::ssize(values));
  const int wanted = std::min(2048, width / 2);
  const cuda::Memory scores = on_card(card, values);
  const cuda::Memory lengths = on_card(card, std::vector(rows, cuda::Row{width}));
  const cuda::Memory draws = on_card(card, std::vector(rows, SamplingParams{1, 0, 0.95F, 0, 0.5}));
  const cuda::Memory out = on_card(card, std::vector<int32_t>(int64_t{rows} * wanted));
  const Tensor in = Tensor::contiguous(first_in<float>(scores), rows, width);
  const int64_t bytes = 4 * std::ssize(values);
  time_calls(card, concat("top ", wanted, ", ", rows, " x ", width), bytes, [&] {
    cuda::top_k(card.stream, {first_in<cuda::Row>(lengths), rows}, in,
                {IndexTensor::contiguous(first_in<int32_t>(out), rows, wanted)});
  });
  time_calls(card, concat("sample with top-p, ", rows, " x ", width), bytes, [&] {
    cuda::sample(card.stream, in, first_in<SamplingParams>(draws), first_in<Token>(out));
  });
}

void time_uploads(const Card& card, int64_t bytes) {
  const cuda::Stream& stream = card.stream;
  const std::vector<std::byte> ordinary(bytes, std::byte{1});
  const cuda::Memory pinned = cuda::allocate_pinned(stream.device(), bytes);
  const cuda::Memory target = cuda::allocate_on(stream.device(), bytes);
  cuda::Uploader uploader(stream);
  const std::string name = concat("upload ", format_bytes(bytes), ", ");
  time_calls(card, name + "pinned", bytes, [&] { stream.copy(target.get(), pinned.get(), bytes); });
  time_calls(card, name + "pageable", bytes,
             [&] { stream.copy(target.get(), ordinary.data(), bytes); });
  time_calls(card, name + "staged as the engine does", bytes,
             [&] { uploader.upload(ordinary, target.get()); });
}

}  // namespace

void time_the_rest_of_a_step(const Card& card) {
  for (const int rows : {1, card.small ? 2 : 64})
    time_choices(card, rows, card.small ? 300 : 129280);
  for (const int shift : {12, card.small ? 16 : 28}) time_uploads(card, int64_t{1} << shift);
}

}  // namespace abyssal::bench
