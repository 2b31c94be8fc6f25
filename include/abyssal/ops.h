// The engine's attention and indexer kernels, behind the interfaces of FlashMLA, DeepGEMM and
// Ascend's lightning indexer. docs/reference/operators.md gives the shapes and layouts.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "abyssal/options.h"

namespace abyssal::ops {

enum class DType { kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kInt32, kInt8, kUInt8 };

/// A strided array in the memory of the operators' device. Arguments are only read, and caches are
/// read in place.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides = {};  ///< In elements. An argument may leave a dense array's out.
  std::shared_ptr<void> owner = {};   ///< Keeps a result's memory alive.
};

/// Empty: each call shares its work out as it runs.
struct FlashMLASchedMeta {};

inline FlashMLASchedMeta get_mla_metadata() { return {}; }

struct DecodeOptions {
  std::optional<float> softmax_scale = {};  ///< Unset: one over the root of q's width.
  bool causal = false;
  bool is_fp8_kvcache = false;
  std::optional<Array> indices = {};
  std::optional<Array> attn_sink = {};
  std::optional<Array> topk_length = {};
  /// DeepSeek V4's second cache, whose listed slots join the same softmax.
  std::optional<Array> extra_k_cache = {};
  std::optional<Array> extra_indices_in_kvcache = {};
  std::optional<Array> extra_topk_length = {};
};

struct DecodeResult {
  Array out;
  Array lse;
};

struct SparseResult {
  Array out;
  Array max_logits;
  Array lse;
};

struct IndexerOptions {
  std::optional<Array> actual_seq_lengths_query = {};
  std::optional<Array> actual_seq_lengths_key = {};
  std::optional<Array> block_table = {};
  std::string layout_query = "BSND";
  std::string layout_key = "BSND";
  int sparse_count = 2048;
  int sparse_mode = 3;
  bool return_value = false;
};

struct IndexerResult {
  Array indices;
  Array values;  ///< Of shape [0] without `return_value`.
};

Array get_paged_mqa_logits_metadata(const Array& context_lens, int block_kv, int num_sms);

/// Where calls on a GPU are enqueued.
struct CudaStream {
  void* handle = nullptr;  ///< A `cudaStream_t`. Null is the default stream.
  /// Gives results and scratch: memory aligned to 256 bytes, which may be reused in the stream's
  /// order once it is let go. Unset: `cudaMallocAsync`.
  std::function<std::shared_ptr<void>(int64_t bytes)> allocate = {};
};

/// Threads and scratch memory, for one caller at a time. A wrong argument throws an `Error` that
/// names it.
class Operators {
 public:
  /// Takes `device`, `isa` and `threads` from the options.
  explicit Operators(const Options& options = {});
  Operators(Operators&&) noexcept;
  Operators& operator=(Operators&&) noexcept;
  ~Operators();

  /// For the calls that follow, which then return without waiting. Only with a GPU.
  void use(const CudaStream& stream);

  DecodeResult flash_mla_with_kvcache(const Array& q, const Array& k_cache,
                                      const std::optional<Array>& block_table,
                                      const std::optional<Array>& cache_seqlens, int head_dim_v,
                                      FlashMLASchedMeta tile_scheduler_metadata = {},
                                      const DecodeOptions& options = {});

  SparseResult flash_mla_sparse_fwd(const Array& q, const Array& kv, const Array& indices,
                                    float sm_scale, int d_v = 512,
                                    const std::optional<Array>& attn_sink = {},
                                    const std::optional<Array>& topk_length = {});

  /// `kv` is the keys and their scales.
  Array fp8_mqa_logits(const Array& q, const std::pair<Array, Array>& kv, const Array& weights,
                       const Array& cu_seq_len_k_start, const Array& cu_seq_len_k_end,
                       bool clean_logits = true, int max_seqlen_k = 0);

  Array fp8_paged_mqa_logits(const Array& q, const Array& kv_cache, const Array& weights,
                             const Array& context_lens, const Array& block_table,
                             const std::optional<Array>& schedule_meta, int max_context_len,
                             bool clean_logits = false);

  IndexerResult lightning_indexer(const Array& query, const Array& key, const Array& weights,
                                  const IndexerOptions& options = {});

  struct Impl;  ///< Private to the library.

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace abyssal::ops
