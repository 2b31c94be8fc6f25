// Arguments come as addresses, which abyssal/_torch/operator_call.py takes from its tensors. A
// CPU's results leave by DLPack, and a GPU's lie in memory that the caller gave.
#include <nanobind/ndarray.h>

#include <bit>

#include "bindings.h"

namespace abyssal::python {
namespace {

using ops::Array;
using ops::DType;
using ops::Operators;
using MaybeArray = std::optional<Array>;

nb::ndarray<nb::pytorch> to_torch(const Array& array) {
  const auto bfloat = static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat);
  const auto floating = static_cast<uint8_t>(nb::dlpack::dtype_code::Float);
  const nb::dlpack::dtype dtype =
      array.dtype == DType::kInt32 ? nb::dtype<int32_t>()
      : array.dtype == DType::kFloat32
          ? nb::dtype<float>()
          : nb::dlpack::dtype{array.dtype == DType::kBFloat16 ? bfloat : floating, 16, 1};
  const nb::capsule owner(new Array(array), [](void* held) noexcept {
    std::default_delete<Array>()(static_cast<Array*>(held));
  });
  const std::vector<size_t> shape(array.shape.begin(), array.shape.end());
  return {array.data, shape.size(), shape.data(), owner, array.strides.data(), dtype};
}

void bind_array(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float8_e4m3fn", DType::kFloat8E4M3)
      .value("int32", DType::kInt32)
      .value("int8", DType::kInt8)
      .value("uint8", DType::kUInt8);

  nb::class_<Array>(module, "Array")
      .def("__init__",
           [](Array* self, uintptr_t address, DType dtype, std::vector<int64_t> shape,
              std::vector<int64_t> strides) {
             new (self)
                 Array{std::bit_cast<void*>(address), dtype, std::move(shape), std::move(strides)};
           })
      .def_prop_ro("address",
                   [](const Array& array) { return std::bit_cast<uintptr_t>(array.data); })
      .def_ro("dtype", &Array::dtype)
      .def_ro("shape", &Array::shape)
      .def_ro("strides", &Array::strides)
      .def("to_torch", &to_torch, nb::rv_policy::reference);
}

// `allocate` returns an address, and keeps that memory itself.
void use(Operators& operators, uintptr_t stream, const nb::callable& allocate) {
  operators.use({std::bit_cast<void*>(stream), [allocate](int64_t bytes) {
                   const nb::gil_scoped_acquire gil;
                   const auto address = nb::cast<uintptr_t>(allocate(bytes));
                   return std::shared_ptr<void>(std::bit_cast<void*>(address), [](void*) {});
                 }});
}

std::vector<Array> decode(Operators& operators, const Array& q, const Array& k_cache,
                          const MaybeArray& block_table, const MaybeArray& cache_seqlens,
                          int head_dim_v, std::optional<float> scale, bool causal, bool fp8,
                          const MaybeArray& indices, const MaybeArray& sink,
                          const MaybeArray& lengths, const MaybeArray& extra_cache,
                          const MaybeArray& extra_indices, const MaybeArray& extra_lengths) {
  const auto [out, lse] = operators.flash_mla_with_kvcache(
      q, k_cache, block_table, cache_seqlens, head_dim_v, {},
      {scale, causal, fp8, indices, sink, lengths, extra_cache, extra_indices, extra_lengths});
  return {out, lse};
}

std::vector<Array> sparse(Operators& operators, const Array& q, const Array& kv,
                          const Array& indices, float scale, int d_v, const MaybeArray& sink,
                          const MaybeArray& lengths) {
  const auto [out, max_logits, lse] =
      operators.flash_mla_sparse_fwd(q, kv, indices, scale, d_v, sink, lengths);
  return {out, max_logits, lse};
}

std::vector<Array> index(Operators& operators, const Array& query, const Array& key,
                         const Array& weights, const MaybeArray& query_lengths,
                         const MaybeArray& key_lengths, const MaybeArray& block_table,
                         const std::string& layout_query, const std::string& layout_key, int count,
                         int mode, bool with_values) {
  const auto [indices, values] =
      operators.lightning_indexer(query, key, weights,
                                  {query_lengths, key_lengths, block_table, layout_query,
                                   layout_key, count, mode, with_values});
  return {indices, values};
}

}  // namespace

void bind_ops(nb::module_& module) {
  bind_array(module);
  nb::class_<Operators>(module, "Operators")
      .def(nb::init<const Options&>())
      .def("use", &use)
      .def("flash_mla_with_kvcache", &decode, WithoutGil())
      .def("flash_mla_sparse_fwd", &sparse, WithoutGil())
      .def("fp8_mqa_logits", &Operators::fp8_mqa_logits, WithoutGil())
      .def("fp8_paged_mqa_logits", &Operators::fp8_paged_mqa_logits, WithoutGil())
      .def("lightning_indexer", &index, WithoutGil());
  module.def("get_paged_mqa_logits_metadata", &ops::get_paged_mqa_logits_metadata);
}

}  // namespace abyssal::python
