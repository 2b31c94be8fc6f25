#include "backend/cuda/cuda_backend.h"

#include <cstdio>

#include "backend/cuda/expansion.h"
#include "backend/cuda/gpu.h"
#include "backend/cuda/kernels/compressor.h"
#include "backend/cuda/kernels/hyper_connections.h"
#include "backend/cuda/kernels/indexer.h"
#include "backend/cuda/kernels/routing.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/sample.h"
#include "backend/cuda/nccl_communicator.h"
#include "core/error.h"

namespace abyssal::cuda {
namespace {

constexpr int64_t kSlabBytes = int64_t{256} << 20;
constexpr size_t kMostGraphs = 128;

bool is_index(const RecordSpec& spec) { return spec.kind == RecordSpec::Kind::kIndexKey; }

}  // namespace

std::unique_ptr<Backend> make_backend(int ordinal, bool graphs) {
  return std::make_unique<CudaBackend>(ordinal, graphs);
}

CudaBackend::CudaBackend(int ordinal, bool graphs) : card_(ordinal), uses_graphs_(graphs) {
  using namespace optional_operation;
  declare(
      {.name = concat("cuda sm", card_.capability),
       .multiplies = [](WeightFormat) { return true; },
       .operations = {kLayerNorm, kHadamard, kAttendExpanded, kSelect, kSample, kCompress, kStreams,
                      kRouteByToken, kClampedSwiglu, kSelectInLevels, kRecall, kBidirectional},
       .rounding = {.products = true, .attention = true},
       .offloads = true});
}

// What is held back goes to the last slab, to graphs, to kernels as they are first loaded, and to
// the driver's rounding of each block.
std::optional<int64_t> CudaBackend::own_memory() const {
  const int64_t free = card_.free_bytes();
  return std::max<int64_t>(free - free / 128 - 2 * kSlabBytes, 0);
}

std::unique_ptr<Buffer> CudaBackend::allocate(int64_t bytes) {
  auto buffer = std::make_unique<DeviceBuffer>(allocate_on(card_, bytes));
  stream_.zero(buffer->data(), bytes);
  return buffer;
}

void CudaBackend::upload(std::span<const std::byte> host, void* device) {
  uploader_.upload(host, device);
}

void CudaBackend::download(const void* device, std::span<std::byte> host) {
  if (offload_) stream_.sleep_until_done();  // The experts need every core.
  stream_.copy(host.data(), device, std::ssize(host));
  stream_.synchronize();
}

// The driver rounds all but small blocks up to 2 MiB, which would waste a fifth of a small expert.
// Experts come in long runs of one size, so a slab that is a multiple of it is used to its end.
Memory CudaBackend::place_weights(int64_t bytes) {
  if (bytes < kSlabBytes / 512 || bytes > kSlabBytes / 8) return allocate_on(card_, bytes);
  const int64_t size = round_up(bytes, Scratch::kAlignment);
  if (slab_left_ < size) {
    slab_ = allocate_on(card_, kSlabBytes / size * size);
    slab_left_ = kSlabBytes / size * size;
  }
  slab_left_ -= size;
  return {slab_, slab_.get() + slab_left_};
}

Memory CudaBackend::grid_of(WeightFormat format) {
  const FormatTraits& own = traits(format);
  if (own.grid == nullptr) return {};
  Memory& grid = grids_[own.grid];
  if (!grid) {
    const std::span entries(own.grid, size_t{1} << (own.indices.bits + own.tops.bits));
    grid = allocate_on(card_, static_cast<int64_t>(entries.size_bytes()));
    upload(std::as_bytes(entries), grid.get());
  }
  return grid;
}

std::unique_ptr<Matrix> CudaBackend::load(const PackedMatrix& matrix) {
  Memory memory = place_weights(matrix.layout.bytes());
  upload({matrix.data, static_cast<size_t>(matrix.layout.bytes())}, memory.get());
  return std::make_unique<DeviceMatrix>(matrix.layout, std::move(memory),
                                        grid_of(matrix.layout.format));
}

std::unique_ptr<Matrix> CudaBackend::load_for_cpu(const PackedMatrix& matrix) {
  return offload_.value().load(matrix);
}

std::unique_ptr<Buffer> CudaBackend::list_experts(std::span<const Mlp> experts) {
  if (const Mlp& any = experts[0]; dynamic_cast<const HostMatrix*>(any.gate.get()) != nullptr) {
    const auto like = [&](const Matrix& matrix) {
      const Memory grid = grid_of(matrix.layout().format);
      return Weights::of(matrix.layout(), nullptr, reinterpret_cast<const uint32_t*>(grid.get()));
    };
    return offload_.value().list(experts, {like(*any.gate), like(*any.up), like(*any.down)});
  }
  const std::vector<const std::byte*> directory = directory_of(experts);
  const std::span bytes = std::as_bytes(std::span(directory));
  std::unique_ptr<Buffer> buffer = allocate(std::ssize(bytes));
  upload(bytes, buffer->data());
  return buffer;
}

std::unique_ptr<KvCache> CudaBackend::make_cache(const RecordSpec& spec, int pages) {
  batch_.serve(spec);
  const Memory memory = allocate_on(card_, record_bytes(spec) * spec.page_records() * pages);
  if (is_index(spec))
    return std::make_unique<DeviceCache<IndexKeys>>(spec, IndexKeys::own(spec, pages, memory.get()),
                                                    memory);
  return std::make_unique<DeviceCache<Records>>(
      spec, Records::own(spec, pages, spec.page_records(), memory.get()), memory);
}

int64_t CudaBackend::record_bytes(const RecordSpec& spec) const {
  const Pages pages = is_index(spec) ? IndexKeys::own(spec, 0, nullptr).codes
                                     : Records::own(spec, 0, kPageTokens, nullptr).pages;
  return pages.page_stride / pages.tokens;
}

int64_t CudaBackend::scratch_bytes(const Limits& limits) const {
  const int64_t linear =
      limits.rows * Inputs::most_bytes(limits.input_width) + 4 * split_floats(card_);
  return std::max({linear + Scratch::kSlack, mlp_scratch_bytes(limits), mix_scratch_bytes(limits),
                   attention_scratch_bytes(card_, limits.rows) + expansion_scratch_bytes(limits),
                   limits.indexed ? selection_scratch_bytes(limits.rows, limits.context) : 0});
}

void CudaBackend::reserve(const Limits& limits) {
  graphs_.clear();
  scratch_ = {};
  limits_ = limits;
  scratch_ = allocate_on(card_, scratch_bytes(limits));
  constexpr int64_t kArrivalBytes = Product::kArrivals * sizeof(uint32_t);
  arrivals_ = allocate_on(card_, kArrivalBytes);
  stream_.zero(arrivals_.get(), kArrivalBytes);
  plans_ = {allocate_on(card_, PlanCache::bytes_for(limits.rows)), limits.rows, {}};
  batch_.reserve(limits.rows);
  if (offload_) offload_->reserve(limits);
}

void CudaBackend::offload_to(std::unique_ptr<Backend> host, const OffloadPlan& plan) {
  offload_.emplace(stream_, uploader_, std::move(host), plan);
}

void CudaBackend::finish_loading() {
  if (offload_) offload_->finish_loading(bench());
}

ExpertShares CudaBackend::expert_shares() const {
  return offload_ ? offload_->shares() : ExpertShares();
}

std::unique_ptr<Communicator> CudaBackend::connect(ProcessGroup& group) {
  group_ = &group;
  auto communicator =
      std::make_unique<NcclCommunicator>(group, stream_, [this] { graphs_.clear(); });
  communicator_ = communicator.get();
  return communicator;
}

void CudaBackend::prepare(const Batch& batch) {
  plans_.keys.clear();
  if (batch_.upload(batch)) graphs_.clear();
}

void CudaBackend::start_step(int rows) {
  if (offload_) offload_->start_step(rows);
}

// The first time, a pass also runs as it is, so that its kernels are loaded before the capture.
void CudaBackend::run_graph(int key, const std::function<void()>& pass) {
  plans_.keys.clear();
  if (!graphs_allowed_ || capture_failed_) return pass();
  const Rows rows = batch_.all_rows();
  const std::tuple shape(key, rows.count, rows.widest);
  if (const auto graph = graphs_.find(shape); graph != graphs_.end()) return graph->second();
  pass();
  if (graphs_.size() == kMostGraphs) graphs_.clear();
  plans_.keys.clear();  // The graph must make its own.
  std::string failure;
  try {
    graphs_.emplace(shape, stream_.capture(pass));
  } catch (const Error& error) {
    // Memory is short, or another thread has waited for the whole device. The step has run anyway.
    failure = error.what();
  }
  // NCCL forbids one rank to replay what another launches anew.
  if (group_ != nullptr) failure = std::ranges::max(group_->exchange(failure));
  if (failure.empty()) return;
  capture_failed_ = true;
  graphs_.clear();
  if (group_ == nullptr || group_->seat().rank == 0)
    std::fprintf(stderr, "abyssal: %s, so decode goes on without graphs\n", failure.c_str());
}

void CudaBackend::embed(const Matrix& table, IndexTensor tokens, Tensor out) {
  cuda::embed(stream_, weights_of(table), tokens, out);
}

void CudaBackend::gather_rows(Tensor x, IndexTensor rows, Tensor out) {
  cuda::gather_rows(stream_, x, rows, out);
}

void CudaBackend::add(Tensor x, float factor, Tensor sum) { cuda::add(stream_, x, factor, sum); }

void CudaBackend::silu_multiply(Tensor gate, Tensor up, float limit) {
  cuda::silu_multiply(stream_, gate, up, limit);
}

void CudaBackend::rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) {
  add_and_norm({x, weight, epsilon, out});
}

void CudaBackend::add_and_norm(const Norm& norm) { cuda::rms_norm(stream_, norm); }

void CudaBackend::layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) {
  cuda::layer_norm(stream_, x, weight, bias, epsilon);
}

void CudaBackend::hadamard(Tensor x) { cuda::hadamard(stream_, x); }

void CudaBackend::rope(Tensor x, Tensor angles, RopeLayout layout) {
  cuda::rope(stream_, x, angles, layout);
}

// Its inputs are yet to be staged.
Product CudaBackend::product_of(Tensor x, const Matrix& weight, Tensor out) const {
  Scratch room = scratch();
  const Inputs inputs = Inputs::take(room, weight.layout().format, x.rows, x.heads, x.width);
  Product product{weights_of(weight), inputs, Operand::of(out)};
  product.partials = room.take<float>(split_floats(card_));
  product.arrivals = bench().arrivals;
  return product;
}

void CudaBackend::linear(Tensor x, const Matrix& weight, Tensor out) {
  Product product = product_of(x, weight, out);
  product.unstaged = x;
  multiply(stream_, product, x.heads);
}

void CudaBackend::norm_and_linear(const Norm& norm, const Matrix& weight, Tensor out) {
  const Product product = product_of(norm.x, weight, out);
  cuda::rms_norm(stream_, norm, product.inputs);
  multiply(stream_, product, norm.x.heads);
}

void CudaBackend::route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) {
  cuda::route(stream_, {spec, logits, out.experts, out.weights, bias}, batch_.live_rows());
}

void CudaBackend::route_by_token(Tensor logits, IndexTensor table, IndexTensor tokens,
                                 const RouterSpec& spec, const Routing& out) {
  cuda::route(stream_, {spec, logits, out.experts, out.weights, {}, table, tokens},
              batch_.live_rows());
}

void CudaBackend::write_cache(KvCache& cache, Tensor first, Tensor second) {
  write_records(stream_, batch_.all_rows(cache.spec()), first, second, records_of(cache));
}

void CudaBackend::rotate_and_cache(KvCache& cache, const Projected& heads) {
  cuda::rotate_and_cache(stream_, batch_.all_rows(cache.spec()), heads, records_of(cache));
}

Attention CudaBackend::attention_of(const KvCache& cache, SegmentRange range,
                                    const Queries& queries, Tensor out) {
  const int first = batch_.first_row(range);
  Attention attention{records_of(cache),
                      batch_.rows(range, cache.spec()),
                      out.heads,
                      Operand::of(queries.first).from(first),
                      Operand::of(queries.second).from(first),
                      Operand::of(out).from(first),
                      queries.scale};
  attention.plans = &plans_;
  if (queries.selection.width > 0)
    attention.selection = queries.selection.slice_rows(first, attention.rows.count);
  if (const Tensor& both = queries.max_and_lse; both.width > 0)
    attention.max_and_lse = {both.at(first), both.at(first) + 1, 1, both.row_stride,
                             both.head_stride};
  return attention;
}

void CudaBackend::attend(const KvCache& cache, SegmentRange range, const Queries& queries,
                         Tensor out) {
  cuda::attend(stream_, scratch(), attention_of(cache, range, queries, out));
}

void CudaBackend::attend_expanded(const KvCache& cache, SegmentRange range, const Queries& queries,
                                  const Matrix& key_up, const Matrix& value_up, Tensor out) {
  for (int index = range.first; index < range.first + range.count; ++index) {
    cuda::attend_expanded(
        stream_, scratch(), limits_, attention_of(cache, {index, 1}, queries, out),
        batch_.host().segments[index].length(), weights_of(key_up), weights_of(value_up));
  }
}

void CudaBackend::write_index_keys(KvCache& cache, Tensor keys) {
  cuda::write_index_keys(stream_, batch_.all_rows(cache.spec()), keys, index_keys_of(cache));
}

void CudaBackend::select_in_levels(const KvCache& cache, SegmentRange range, Tensor queries,
                                   Tensor head_weights, const Candidates& candidates,
                                   IndexTensor out) {
  const int first = batch_.first_row(range);
  const Rows rows = batch_.rows(range, cache.spec());
  Scoring scoring{index_keys_of(cache), rows, queries.heads, Operand::of(queries).from(first),
                  Operand::of(head_weights).from(first)};
  Selection selection{out.slice_rows(first, rows.count)};
  // Without lists, a prompt's rows share their keys. A graph must serve every length.
  const bool is_padded = batch_.live_rows() != nullptr;
  const int longest = is_padded
                          ? limits_.context
                          : std::ranges::max(batch_.host().segments, {}, &Segment::length).length();
  const int most_keys = std::max(cache.spec().records_in(longest), 1);
  const int held = candidates.blocks.width * candidates.block_keys;
  if (held > 0 && (is_padded || most_keys > held)) {
    BlockLists& lists = candidates.are_given ? scoring.within : selection.best_blocks;
    lists = {candidates.blocks.slice_rows(first, rows.count), candidates.block_keys, rows.data};
  }
  select_keys(stream_, scratch(), scoring, most_keys, selection);
}

void CudaBackend::compress(KvCache& cache, Tensor inputs, Tensor bias, Tensor out) {
  cuda::compress(stream_, records_of(cache), batch_.all_rows(cache.spec()), inputs, bias, out);
}

void CudaBackend::attend_windowed(const KvCache& window, const KvCache* entries, SegmentRange range,
                                  const Queries& queries, Tensor out) {
  Attention attention = attention_of(entries != nullptr ? *entries : window, range, queries, out);
  attention.window = {records_of(window).pages, batch_.rows(range, window.spec()),
                      window.spec().window};
  attention.sinks = queries.sinks.data;
  if (entries == nullptr) {
    attention.cache.pages = {};
    attention.rows = batch_.rows(range);
  }
  cuda::attend(stream_, scratch(), attention);
}

void CudaBackend::weigh_streams(Tensor streams, const StreamWeights& weights,
                                const StreamSpec& spec, Tensor mix) {
  cuda::weigh_streams(stream_, scratch(), streams, weights, spec, mix);
}

void CudaBackend::read_streams(Tensor streams, Tensor mix, Tensor out) {
  cuda::read_streams(stream_, streams, mix, out);
}

void CudaBackend::write_streams(Tensor branch, Tensor mix, Tensor streams) {
  cuda::write_streams(stream_, branch, mix, streams);
}

void CudaBackend::recall(Tensor memory, Tensor weights, float epsilon, Tensor streams) {
  cuda::recall(stream_, memory, weights, epsilon, streams);
}

void CudaBackend::mlp(Tensor x, const Mlp& weights, Tensor out) {
  run_mlp(bench(), x, weights, out);
}

void CudaBackend::begin_experts(const ExpertWork& work) {
  if (work.is_offloaded) return;
  const DeviceExperts experts{weights_of(work.routed[0]), work.routed[0].limit,
                              static_cast<Directory>(work.directory->data()),
                              static_cast<int>(work.routed.size())};
  activated_.emplace(bench(), experts, work);
}

void CudaBackend::finish_experts(const ExpertWork& work, Tensor out) {
  if (!work.is_offloaded) return activated_.value().finish(work, out);
  const bool is_padded = batch_.live_rows() != nullptr;
  // Only this wait would notice that another rank has been lost.
  if (communicator_ != nullptr && !is_padded && Offload::may_stream(work)) communicator_->finish();
  offload_.value().run(bench(), work, is_padded, out);
}

void CudaBackend::sample(Tensor logits, std::span<const SamplingParams> draws,
                         std::span<Token> tokens) {
  Scratch room = scratch();
  auto* settings = room.take<SamplingParams>(logits.rows);
  auto* drawn = room.take<Token>(logits.rows);
  upload(std::as_bytes(draws), settings);
  cuda::sample(stream_, logits, settings, drawn);
  download(drawn, std::as_writable_bytes(tokens));
}

}  // namespace abyssal::cuda
