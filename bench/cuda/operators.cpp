// The shapes that FlashMLA and DeepGEMM publish figures for, counted as they count.
#include <random>

#include "backend/host/record_layout.h"
#include "bench.h"
#include "core/random.h"
#include "twin.h"

namespace abyssal::bench {
namespace {

using enum ops::DType;

constexpr int kPatternRecords = 4099;  // A prime, so that no two pages are alike for a long way.
constexpr int kChecked = 2;            // Sequences or rows.
// Twice FlashMLA's bound, whose test has scales that are powers of two and so rounds no values.
constexpr double kMostDissimilar = 1e-5;

template <typename Code, typename Encode>
std::vector<Code> random_codes(int64_t count, float limit, const Encode& encode) {
  std::vector<float> values(count);
  fill_random(count, limit, values.data(), count);
  std::vector<Code> codes(count);
  std::ranges::transform(values, codes.begin(), encode);
  return codes;
}

class Rig {
 public:
  explicit Rig(const Card& card) : card_(card), gpu_(on_gpu()) { gpu_.use({card.stream.handle()}); }

  bool passed() const { return passed_; }

  void dense_decode(int batch, int heads, int rows, int mean_length) {
    const Sequences sequences = make_sequences(batch, mean_length, rows);
    const Twin q = bf16({batch, rows, heads, 576});
    const Twin cache = bf16({sequences.pages, 64, 1, 576});
    measure(concat("dense decode, ", batch, " x ", mean_length, ", ", heads, " heads, s_q ", rows),
            1152 * sequences.tokens + 2176.0 * batch * rows * heads,
            1088.0 * heads * rows * sequences.tokens, [&](ops::Operators& on, bool gpu, bool) {
              return on
                  .flash_mla_with_kvcache(
                      q.on(gpu, kChecked), cache.on(gpu), sequences.table.on(gpu, kChecked),
                      sequences.lengths.on(gpu, kChecked), 512, {}, {.causal = true})
                  .out;
            });
  }

  void sparse_decode(int batch, int heads, int rows, int topk, int length) {
    const RecordLayout layout({RecordSpec::Kind::kLatent, CacheFormat::kFp8, 1, 512, 64});
    const auto values = random_codes<float>(kPatternRecords * 576L, 1, std::identity());
    std::vector<std::byte> records(int64_t{kPatternRecords} * layout.bytes);
    for (int64_t i = 0; i < kPatternRecords; ++i)
      layout.encode(&values[576 * i], &records[layout.bytes * i]);
    const Twin cache(card_.stream, kUInt8, {int64_t{batch} * length / 64, 64, 1, layout.bytes},
                     records);
    const Twin q = bf16({batch, rows, heads, 576});
    const Twin indices = random_indices({batch, rows, topk}, length, length);
    const double queries = 1.0 * batch * rows;
    measure(concat("sparse FP8 decode, ", batch, " x ", topk, " of ", length, ", s_q ", rows),
            queries * (656.0 * topk + 2176 * heads), queries * heads * topk * 1088,
            [&](ops::Operators& on, bool gpu, bool) {
              return on
                  .flash_mla_with_kvcache(
                      q.on(gpu, kChecked), cache.on(gpu), {}, {}, 512, {},
                      {.is_fp8_kvcache = true, .indices = indices.on(gpu, kChecked)})
                  .out;
            });
  }

  void sparse_prefill(int rows, int heads, int topk, int length) {
    const Twin q = bf16({rows, heads, 576});
    const Twin kv = bf16({length, 1, 576});
    const Twin indices = random_indices({rows, 1, topk}, length, 0);
    measure(concat("sparse prefill, ", rows, " x ", topk, " of ", length),
            1152.0 * length + 2176.0 * rows * heads, 1088.0 * rows * heads * topk,
            [&](ops::Operators& on, bool gpu, bool) {
              return on
                  .flash_mla_sparse_fwd(q.on(gpu, kChecked), kv.on(gpu), indices.on(gpu, kChecked),
                                        0.04F)
                  .out;
            });
  }

  void paged_indexer(int batch, int next_n, int mean_length) {
    const Sequences sequences = make_sequences(batch, mean_length, next_n);
    std::vector<uint8_t> pages = fp8_codes(67L * 64 * 132);
    for (int64_t key = 0; key < 67L * 64; ++key)
      store(reinterpret_cast<std::byte*>(&pages[key / 64 * 64 * 132 + 64L * 128]), key % 64,
            0.5F + key % 7);
    const Twin cache(card_.stream, kUInt8, {sequences.pages, 64, 1, 132}, pages);
    const Twin q(card_.stream, kFloat8E4M3, {batch, next_n, 64, 128}, fp8_codes(100'003));
    const Twin weights = floats({int64_t{batch} * next_n, 64});
    const auto columns = static_cast<int>(64 * sequences.table.on(false).shape[1]);
    measure(concat("paged indexer, ", batch, " x ", mean_length, ", next_n ", next_n),
            (132 + 4 * next_n) * sequences.tokens, 8192.0 * next_n * sequences.tokens,
            [&](ops::Operators& on, bool gpu, bool clean) {
              return on.fp8_paged_mqa_logits(q.on(gpu, kChecked), cache.on(gpu),
                                             weights.on(gpu, int64_t{kChecked} * next_n),
                                             sequences.lengths.on(gpu, kChecked),
                                             sequences.table.on(gpu, kChecked), {}, columns, clean);
            });
  }

  // The rows are the last of one causal sequence.
  void ragged_indexer(int rows, int keys) {
    std::vector<int32_t> limits(rows);
    std::iota(limits.begin(), limits.end(), keys - rows + 1);
    const Twin starts(card_.stream, kInt32, {rows}, std::vector{0});
    const Twin ends(card_.stream, kInt32, {rows}, limits);
    const Twin q(card_.stream, kFloat8E4M3, {rows, 64, 128}, fp8_codes(100'003));
    const Twin codes(card_.stream, kFloat8E4M3, {keys, 128}, fp8_codes(200'003));
    const Twin scales(card_.stream, kFloat32, {keys}, std::vector{0.5F, 1.0F, 3.0F});
    const Twin weights = floats({rows, 64});
    const double pairs = std::reduce(limits.begin(), limits.end(), 0.0);
    measure(concat("ragged indexer, ", rows, " x ", keys), 4 * pairs + 132.0 * keys + 8192.0 * rows,
            8192 * pairs, [&](ops::Operators& on, bool gpu, bool clean) {
              return on.fp8_mqa_logits(q.on(gpu, kChecked), {codes.on(gpu), scales.on(gpu)},
                                       weights.on(gpu, kChecked), starts.on(gpu, kChecked),
                                       ends.on(gpu, kChecked), clean);
            });
  }

 private:
  struct Sequences {
    Twin lengths;
    Twin table;
    int64_t pages;
    double tokens;
  };

  // Lengths are normal, with a deviation of half the mean, and pages are in random order.
  Sequences make_sequences(int batch, int mean, int least) {
    std::normal_distribution<double> normal(mean, mean / 2.0);
    std::vector<int32_t> lengths(batch);
    int pages = 0;
    for (int32_t& length : lengths) {
      length = std::max(static_cast<int>(normal(generator_)), least);
      pages += ceil_div(length, 64);
    }
    std::vector<int32_t> order(pages);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, generator_);
    const int64_t width = ceil_div(std::ranges::max(lengths), 64);
    std::vector<int32_t> table(batch * width);
    for (int64_t i = 0, used = 0; i < batch; used += ceil_div(lengths[i++], 64))
      std::copy_n(&order[used], ceil_div(lengths[i], 64), &table[i * width]);
    return {{card_.stream, kInt32, {batch}, lengths},
            {card_.stream, kInt32, {batch, width}, table},
            pages,
            std::reduce(lengths.begin(), lengths.end(), 0.0)};
  }

  // Each entry of the first axis draws from its own `length` slots, which lie `step` apart.
  Twin random_indices(const std::vector<int64_t>& shape, int length, int step) {
    std::vector<int32_t> indices(shape[0] * shape[1] * shape[2]);
    for (int64_t i = 0; i < std::ssize(indices); ++i)
      indices[i] = static_cast<int32_t>(i / (shape[1] * shape[2]) * step + generator_() % length);
    return {card_.stream, kInt32, shape, indices};
  }

  Twin bf16(const std::vector<int64_t>& shape) const {
    return {card_.stream, kBFloat16, shape,
            random_codes<uint16_t>(kPatternRecords * 576L, 1, to_bf16)};
  }
  Twin floats(const std::vector<int64_t>& shape) const {
    return {card_.stream, kFloat32, shape, random_codes<float>(1009, 1, std::identity())};
  }
  static std::vector<uint8_t> fp8_codes(int64_t count) {
    return random_codes<uint8_t>(count, 2, to_fp8);
  }

  // call(operators, whether they are the GPU's, whether the result will be compared).
  template <typename Call>
  void measure(const std::string& name, double bytes, double multiply_adds, const Call& call) {
    const double distance =
        dissimilarity(card_.stream, call(cpu_, false, true), call(gpu_, true, true));
    const int repeats = card_.small ? 1 : 10;
    // A graph keeps the host's pace out of it.
    Pool pool{card_.stream.device()};
    gpu_.use({card_.stream.handle(), std::ref(pool)});
    const auto once = [&] {
      pool.next = 0;
      call(gpu_, true, false);
    };
    once();
    const std::function<void()> graph = card_.stream.capture([&] {
      for (int i = 0; i < repeats; ++i) once();
    });
    const double seconds =
        std::min(card_.stream.seconds_for(graph), card_.stream.seconds_for(graph));
    gpu_.use({card_.stream.handle()});
    const bool right = distance < kMostDissimilar;
    passed_ &= right;
    card_.report(name, seconds / repeats, bytes, multiply_adds,
                 right ? "" : concat("WRONG by ", distance));
  }

  // Gives every repeat of a call the blocks that the first got.
  struct Pool {
    const cuda::Card& device;
    std::vector<cuda::Memory> blocks = {};
    size_t next = 0;

    std::shared_ptr<void> operator()(int64_t bytes) {
      if (next == blocks.size()) blocks.push_back(cuda::allocate_on(device, bytes));
      return blocks[next++];
    }
  };

  const Card& card_;
  ops::Operators gpu_;
  ops::Operators cpu_;
  std::mt19937 generator_{1};
  bool passed_ = true;
};

}  // namespace

bool time_operators(const Card& card) {
  Rig rig(card);
  if (card.small) {
    rig.dense_decode(3, 16, 2, 200);
    rig.sparse_decode(3, 20, 2, 64, 256);
    rig.sparse_prefill(3, 20, 64, 256);
    rig.paged_indexer(3, 4, 200);
    rig.ragged_indexer(10, 300);
    return rig.passed();
  }
  for (const int length : {4096, 32768}) {
    for (const int heads : {16, 128}) {
      for (const int rows : {1, 2}) rig.dense_decode(128, heads, rows, length);
    }
    rig.dense_decode(2, 128, 1, length);
  }
  for (const int batch : {2, 64, 74, 128}) rig.sparse_decode(batch, 128, 2, 2048, 32768);
  for (const int length : {8192, 131072}) rig.sparse_prefill(4096, 128, 2048, length);
  for (const int length : {8192, 65536}) {
    for (const int next_n : {1, 2, 3, 4}) rig.paged_indexer(256, next_n, length);
    rig.ragged_indexer(2048, length);
  }
  return rig.passed();
}

}  // namespace abyssal::bench
