// Passes each operation to abyssal._torch.backend. A pointer is a buffer's number and an offset.
#include <map>

#include "backend/plugin.h"
#include "bindings.h"
#include "core/error.h"
#include "core/system.h"
#include "formats/names.h"
#include "formats/plain_matrix.h"

namespace abyssal::python {
namespace {

constexpr int kOffsetBits = 40;

using Buffers = std::map<uintptr_t, Held>;

struct TorchBuffer final : Buffer {
  TorchBuffer(Buffers& all, Held held)
      : all(all), number(all.empty() ? 1 : all.rbegin()->first + 1) {
    all[number] = std::move(held);
  }
  TorchBuffer(TorchBuffer&&) = delete;
  ~TorchBuffer() override { all.erase(number); }
  void* data() const override { return std::bit_cast<void*>(number << kOffsetBits); }

  Buffers& all;
  uintptr_t number;
};

struct TorchMatrix final : Matrix {
  TorchMatrix(const MatrixLayout& shape, Held held) : shape(shape), held(std::move(held)) {}
  const MatrixLayout& layout() const override { return shape; }

  MatrixLayout shape;
  Held held;
};

struct TorchCache final : KvCache {
  TorchCache(const RecordSpec& spec, Held held) : KvCache(spec), held(std::move(held)) {}

  Held held;
};

// Takes the GIL for `work`, and makes one line of what PyTorch raises.
template <typename Work>
auto in_python(const char* operation, const Work& work) {
  const nb::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const std::string message = message_of(error);
    if (error.matches(nb::module_::import_("abyssal._errors").attr("Error"))) throw Error(message);
    fail("PyTorch failed in '", operation, "': ", message.substr(0, message.find('\n')));
  }
}

class TorchBackend final : public Backend {
 public:
  TorchBackend(Held inner, int threads, const Seat& seat)
      : inner_(std::move(inner)), pool_(threads), seat_(seat) {
    using namespace optional_operation;
    declare(
        {.name = call<std::string>("name"),
         .multiplies = has_plain_form,
         .operations = {kLayerNorm, kHadamard, kAttendExpanded, kSelect, kCompress, kStreams,
                        kRouteByToken, kClampedSwiglu, kSelectInLevels, kRecall, kBidirectional},
         .rounding = {.whole_products = true},
         .static_shapes = {call<std::vector<int>>("row_buckets"), call<bool>("warms_up")}});
  }

  std::optional<int64_t> own_memory() const override {
    const auto free = call<std::optional<int64_t>>("free_bytes");
    return free ? *free : available_memory() / seat_.local_ranks;
  }
  std::unique_ptr<Buffer> allocate(int64_t bytes) override {
    return std::make_unique<TorchBuffer>(buffers_, call<Held>("allocate", bytes));
  }
  void upload(std::span<const std::byte> host, void* device) override {
    if (!host.empty()) call("upload", host, Place{device});
  }
  void download(const void* device, std::span<std::byte> host) override {
    if (!host.empty()) call("download", Place{device}, std::span<const std::byte>(host));
  }
  std::unique_ptr<Matrix> load(const PackedMatrix& matrix) override { return load(matrix, false); }
  std::unique_ptr<Matrix> load_precise(const PackedMatrix& matrix) override {
    return load(matrix, true);
  }
  std::unique_ptr<Buffer> list_experts(std::span<const Mlp> experts) override {
    return std::make_unique<TorchBuffer>(buffers_, call<Held>("list_experts", experts));
  }
  std::unique_ptr<KvCache> make_cache(const RecordSpec& spec, int pages) override {
    return std::make_unique<TorchCache>(spec, call<Held>("make_cache", spec, pages));
  }
  int64_t record_bytes(const RecordSpec& spec) const override {
    return call<int64_t>("record_bytes", spec);
  }
  int64_t scratch_bytes(const Limits& limits) const override {
    return call<int64_t>(
        "scratch_bytes", limits.rows,
        limits.input_width + limits.hidden_width + limits.experts_per_token * limits.stream_width);
  }
  void reserve(const Limits& limits) override { call("reserve", limits.rows, limits.context); }
  std::unique_ptr<Communicator> connect(ProcessGroup& group) override;

  void prepare(const Batch& batch) override { call("prepare", batch); }
  void set_warming(bool on) override { call("set_warming", on); }
  void synchronize() override { call("synchronize"); }

  void embed(const Matrix& table, IndexTensor tokens, Tensor out) override {
    call("embed", table, tokens.first_rows(out.rows), out);
  }
  void gather_rows(Tensor x, IndexTensor rows, Tensor out) override {
    call("gather_rows", x, rows.first_rows(out.rows), out);
  }
  void add(Tensor x, float factor, Tensor sum) override { call("add", x, factor, sum); }
  void silu_multiply(Tensor gate, Tensor up, float limit) override {
    call("silu_multiply", gate, up, limit);
  }
  void rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) override {
    call("rms_norm", x, weight, epsilon, out);
  }
  void layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) override {
    call("layer_norm", x, weight, bias, epsilon);
  }
  void hadamard(Tensor x) override { call("hadamard", x); }
  void rope(Tensor x, Tensor angles, RopeLayout layout) override {
    call("rope", x, angles.first_rows(x.rows), layout == RopeLayout::kInterleaved);
  }
  void linear(Tensor x, const Matrix& weight, Tensor out) override {
    call("linear", x, weight, out);
  }
  void route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) override {
    call("route", logits, bias, spec, out.experts, out.weights);
  }
  void route_by_token(Tensor logits, IndexTensor table, IndexTensor tokens, const RouterSpec& spec,
                      const Routing& out) override {
    call("route_by_token", logits, table, tokens.first_rows(logits.rows), spec, out.experts,
         out.weights);
  }
  void weigh_streams(Tensor streams, const StreamWeights& weights, const StreamSpec& spec,
                     Tensor mix) override {
    call("weigh_streams", streams, weights.projection, weights.scale, weights.base, spec, mix);
  }
  void read_streams(Tensor streams, Tensor mix, Tensor out) override {
    call("read_streams", streams, mix, out);
  }
  void write_streams(Tensor branch, Tensor mix, Tensor streams) override {
    call("write_streams", branch, mix, streams);
  }
  void recall(Tensor memory, Tensor weights, float epsilon, Tensor streams) override {
    call("recall", memory, weights, epsilon, streams);
  }
  void write_cache(KvCache& cache, Tensor first, Tensor second) override {
    call("write_cache", cache, first, second);
  }
  void attend(const KvCache& cache, SegmentRange range, const Queries& queries,
              Tensor out) override {
    call("attend", cache, range, queries.first, queries.second, queries.scale,
         queries.selection.first_rows(out.rows), out, queries.max_and_lse);
  }
  void attend_expanded(const KvCache& cache, SegmentRange range, const Queries& queries,
                       const Matrix& key_up, const Matrix& value_up, Tensor out) override {
    call("attend_expanded", cache, range, queries.first, queries.second, queries.scale, key_up,
         value_up, out);
  }
  void attend_windowed(const KvCache& window, const KvCache* entries, SegmentRange range,
                       const Queries& queries, Tensor out) override {
    call("attend_windowed", window, entries, range, queries.first, queries.second, queries.scale,
         queries.selection.first_rows(out.rows), queries.sinks, out);
  }
  void compress(KvCache& cache, Tensor inputs, Tensor bias, Tensor out) override {
    call("compress", cache, inputs, bias, out);
  }
  void write_index_keys(KvCache& cache, Tensor keys) override {
    call("write_cache", cache, keys, Tensor());
  }
  void select(const KvCache& cache, SegmentRange range, Tensor queries, Tensor head_weights,
              IndexTensor out) override {
    call("select", cache, range, queries, head_weights, out.first_rows(queries.rows));
  }
  void select_in_levels(const KvCache& cache, SegmentRange range, Tensor queries,
                        Tensor head_weights, const Candidates& candidates,
                        IndexTensor out) override {
    call(candidates.are_given ? "select_among_candidates" : "select_with_candidates", cache, range,
         queries, head_weights, candidates.blocks.first_rows(queries.rows), candidates.block_keys,
         out.first_rows(queries.rows));
  }
  void mlp(Tensor x, const Mlp& weights, Tensor out) override { call("mlp", x, &weights, out); }
  void finish_experts(const ExpertWork& work, Tensor out) override {
    call("experts", work.x, work.routing.experts, work.routing.weights, *work.directory,
         work.first_expert, work.shared, out);
  }

  template <typename Result = void, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    return in_python(method, [&]() -> Result {
      [[maybe_unused]] nb::object result = inner_->attr(method)(convert(arguments)...);
      if constexpr (std::is_same_v<Result, Held>) {
        return hold(std::move(result));
      } else if constexpr (!std::is_void_v<Result>) {
        return nb::cast<Result>(result);
      }
    });
  }

 private:
  struct Place {
    const void* pointer;
  };

  std::unique_ptr<Matrix> load(const PackedMatrix& matrix, bool precise) {
    const PlainMatrix plain = make_plain(matrix, pool_);
    return std::make_unique<TorchMatrix>(
        matrix.layout, call<Held>("load", std::span(plain.codes),
                                  std::as_bytes(std::span(plain.scales)), matrix.layout, precise));
  }

  // Arguments, as the Python side takes them.

  template <typename Plain>
  requires std::is_arithmetic_v<Plain> || std::is_same_v<Plain, std::vector<int>>
  static Plain convert(const Plain& value) { return value; }

  // The buffer, and an offset in its 32-bit words.
  nb::tuple convert(Place place) const {
    const auto address = std::bit_cast<uintptr_t>(place.pointer);
    return nb::make_tuple(*buffers_.at(address >> kOffsetBits),
                          address % (uintptr_t{1} << kOffsetBits) / 4);
  }

  template <typename T>
  nb::object convert(const View<T>& view) const {
    if (view.width == 0) return nb::none();
    const nb::tuple place = convert(Place{view.data});
    return place[0].attr("view")(std::is_integral_v<T>, place[1], view.rows, view.heads, view.width,
                                 view.row_stride, view.head_stride);
  }

  // Writable, since PyTorch warns of any other.
  static nb::object convert(std::span<const std::byte> bytes) {
    if (bytes.empty()) return nb::none();
    auto* memory = const_cast<char*>(reinterpret_cast<const char*>(bytes.data()));
    return nb::steal(PyMemoryView_FromMemory(memory, std::ssize(bytes), PyBUF_WRITE));
  }

  nb::object convert(const Buffer& buffer) const { return convert(Place{buffer.data()})[0]; }
  static nb::object convert(const Matrix& matrix) {
    return *static_cast<const TorchMatrix&>(matrix).held;
  }
  static nb::object convert(const KvCache& cache) {
    return *static_cast<const TorchCache&>(cache).held;
  }
  static nb::object convert(const KvCache* cache) {
    return cache == nullptr ? nb::none() : convert(*cache);
  }
  static nb::object convert(const Mlp* mlp) {
    if (mlp == nullptr) return nb::none();
    return nb::make_tuple(convert(*mlp->gate), convert(*mlp->up), convert(*mlp->down), mlp->limit);
  }
  static nb::list convert(std::span<const Mlp> experts) {
    nb::list all;
    for (const Mlp& expert : experts) all.append(convert(&expert));
    return all;
  }
  static nb::tuple convert(SegmentRange range) { return nb::make_tuple(range.first, range.count); }
  static nb::tuple convert(const MatrixLayout& layout) {
    return nb::make_tuple(std::string(name_of(layout.format)), layout.heads, layout.rows,
                          layout.columns);
  }
  static nb::tuple convert(const RecordSpec& spec) {
    return nb::make_tuple(static_cast<int>(spec.kind), std::string(name_of(spec.format)),
                          spec.groups, spec.first_width, spec.second_width, spec.ratio, spec.window,
                          spec.page_tokens, spec.page_records(), spec.bidirectional);
  }
  static nb::tuple convert(const RouterSpec& spec) {
    return nb::make_tuple(static_cast<int>(spec.scoring), spec.groups, spec.groups_kept,
                          spec.keys_per_group_score, spec.normalize, spec.scale);
  }
  static nb::tuple convert(const StreamSpec& spec) {
    return nb::make_tuple(spec.iterations, spec.epsilon, spec.norm_epsilon);
  }
  static nb::list convert(const Batch& batch) {
    nb::list segments;
    for (const Segment& segment : batch.segments) {
      const size_t most = ceil_div(segment.length(), kPageTokens);  // No cache has smaller pages.
      const auto table = [&](std::span<const PageId> pages) {
        return nb::bytes(pages.data(), std::min(pages.size(), most) * sizeof(PageId));
      };
      segments.append(nb::make_tuple(segment.first_row, segment.rows, segment.cached,
                                     table(segment.pages), table(segment.sliding_pages)));
    }
    return segments;
  }

  Held inner_;
  ThreadPool pool_;  // For loading.
  Seat seat_;
  Buffers buffers_;
};

class TorchCommunicator final : public Communicator {
 public:
  explicit TorchCommunicator(const TorchBackend& backend) : backend_(backend) {}

  void all_reduce(Tensor x) override { backend_.call("all_reduce", x); }
  void gather(Tensor x, std::span<const int> cuts) override {
    backend_.call("gather", x, std::vector(cuts.begin(), cuts.end()));
  }

 private:
  const TorchBackend& backend_;
};

std::unique_ptr<Communicator> TorchBackend::connect(ProcessGroup& /*group*/) {
  return std::make_unique<TorchCommunicator>(*this);
}

class TorchPlugin final : public DevicePlugin {
 public:
  TorchPlugin(Held make, bool trusted) : make_(std::move(make)), trusted_(trusted) {}

  std::unique_ptr<Backend> make_backend(int threads, const Seat& seat) override {
    return std::make_unique<TorchBackend>(
        in_python("start", [&] { return hold((*make_)(threads)); }), threads, seat);
  }
  bool trusted() const override { return trusted_; }

 private:
  Held make_;
  bool trusted_;
};

}  // namespace

void bind_torch_backend(nb::module_& module) {
  module.def("plug_in", [](Options& options, nb::callable make_backend, bool trusted) {
    options.plugin = std::make_shared<TorchPlugin>(hold(std::move(make_backend)), trusted);
  });
}

}  // namespace abyssal::python
