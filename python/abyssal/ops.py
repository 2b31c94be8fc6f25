"""The engine's attention and indexer kernels, on PyTorch's CPU and CUDA tensors.

The names, signatures and layouts are those of FlashMLA, DeepGEMM and Ascend's lightning indexer, so
a caller changes only the import. docs/reference/operators.md gives the shapes. Caches are read
where they lie, by `torch.get_num_threads()` threads or on the current stream. A wrong argument
raises an `abyssal.Error` naming it.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from abyssal import _core
from abyssal._arguments import flag, integer, number, optional, text, wrong
from abyssal._errors import Error
from abyssal._torch.operator_call import Call, holds_off_exit

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mla_metadata",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "lightning_indexer",
    "npu_lightning_indexer",
]

_UNLIMITED = 2**63 - 1
_SCHEDULE_WIDTH = 8


@dataclass
class FlashMLASchedMeta:
    """Empty: each call shares its work out as it runs. So it never goes stale."""


@holds_off_exit
def get_mla_metadata(
    cache_seqlens: object = None, *args: object, **kwargs: object
) -> tuple[FlashMLASchedMeta, None] | tuple[Tensor, Tensor]:
    """FlashMLA's schedule, in its form of 2026 or, given the lengths, of 2025. No kernel reads it.

    Callers of the older form copy it into buffers of their own, so it has those shapes.
    """
    if not isinstance(cache_seqlens, Tensor):
        return FlashMLASchedMeta(), None
    return (
        cache_seqlens.new_zeros((1, _SCHEDULE_WIDTH), dtype=torch.int32),
        cache_seqlens.new_zeros(cache_seqlens.numel() + 1, dtype=torch.int32),
    )


def _into(out: object, result: Tensor) -> Tensor:
    if out is None:
        return result
    if not isinstance(out, Tensor):
        raise wrong("out", "a torch tensor", type(out))
    wanted, given = (f"{list(t.shape)} of {t.dtype} on {t.device}" for t in (result, out))
    if given != wanted:
        raise Error(f"out must be {wanted}, not {given}")
    return out.copy_(result)


@holds_off_exit
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """MLA over a paged cache: all of each sequence, or with `indices` the slots that it lists.

    DeepSeek V4 lists more slots in `extra_k_cache`, which share the softmax.

    Returns out [batch, s_q, h_q, 512], and lse [batch, h_q, s_q] as a natural logarithm.
    """
    call = Call("q", q)
    result, lse = call.run(
        _core.Operators.flash_mla_with_kvcache,
        call.array("q", q),
        call.cache("k_cache", k_cache),
        optional(call.array, "block_table", block_table),
        optional(call.array, "cache_seqlens", cache_seqlens),
        integer("head_dim_v", head_dim_v),
        optional(number, "softmax_scale", softmax_scale),
        flag("causal", causal),
        flag("is_fp8_kvcache", is_fp8_kvcache),
        optional(call.array, "indices", indices),
        optional(call.array, "attn_sink", attn_sink),
        optional(call.array, "topk_length", topk_length),
        optional(call.cache, "extra_k_cache", extra_k_cache),
        optional(call.array, "extra_indices_in_kvcache", extra_indices_in_kvcache),
        optional(call.array, "extra_topk_length", extra_topk_length),
    )
    return _into(out, result), lse


@holds_off_exit
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """MLA of each query over the rows of `kv` that `indices` lists.

    Returns out [s_q, h_q, 512], then max_logits and lse [s_q, h_q], as natural logarithms.
    """
    call = Call("q", q)
    result, max_logits, lse = call.run(
        _core.Operators.flash_mla_sparse_fwd,
        call.array("q", q),
        call.cache("kv", kv),
        call.array("indices", indices),
        number("sm_scale", sm_scale),
        integer("d_v", d_v),
        optional(call.array, "attn_sink", attn_sink),
        optional(call.array, "topk_length", topk_length),
    )
    return _into(out, result), max_logits, lse


@holds_off_exit
def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """The indexer's scores [queries, keys], each query for its own range of the keys."""
    if not isinstance(kv, tuple | list) or len(kv) != 2:
        raise wrong("kv", "a pair of the keys and their scales", type(kv))
    call = Call("q", q)
    [logits] = call.run(
        _core.Operators.fp8_mqa_logits,
        call.array("q", q),
        (call.cache("kv[0]", kv[0]), call.array("kv[1]", kv[1])),
        call.array("weights", weights),
        call.array("cu_seq_len_k_start", cu_seq_len_k_start),
        call.array("cu_seq_len_k_end", cu_seq_len_k_end),
        flag("clean_logits", clean_logits),
        integer("max_seqlen_k", max_seqlen_k),
    )
    return logits


def get_num_sms() -> int:
    """The threads, for callers that size a schedule by it."""
    return int(torch.get_num_threads())


@holds_off_exit
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """DeepGEMM's schedule, [num_sms + 1, 2]. The kernels take it and don't need it.

    On a GPU, where they make their own plan, it is zeros.
    """
    call = Call("context_lens", context_lens)
    if call.on_gpu:
        return context_lens.new_zeros((max(integer("num_sms", num_sms), 0) + 1, 2))
    schedule = _core.get_paged_mqa_logits_metadata(
        call.array("context_lens", context_lens),
        integer("block_kv", block_kv),
        integer("num_sms", num_sms),
    )
    return schedule.to_torch()


@holds_off_exit
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """The indexer's scores [batch * next_n, max_context_len] over a paged cache.

    `context_lens` is [batch], or [batch, next_n] with a limit for each query. `indices` is a hint
    that changes no result.
    """
    call = Call("q", q)
    [logits] = call.run(
        _core.Operators.fp8_paged_mqa_logits,
        call.array("q", q),
        call.cache("kv_cache", kv_cache),
        call.array("weights", weights),
        call.array("context_lens", context_lens),
        call.array("block_table", block_table),
        optional(call.array, "schedule_meta", schedule_meta),
        integer("max_context_len", max_context_len),
        flag("clean_logits", clean_logits),
    )
    return logits


def _fp8_queries(q: tuple[Tensor, Tensor | None], logits_dtype: torch.dtype) -> Tensor:
    if not isinstance(q, tuple | list) or len(q) != 2:
        raise wrong("q", "a pair of the queries and None", type(q))
    if q[1] is not None:
        raise Error("q has scales, which mean FP4: only FP8 queries and keys are taken")
    if logits_dtype not in (torch.float32, torch.bfloat16):
        raise wrong("logits_dtype", "torch.float32 or torch.bfloat16", logits_dtype)
    return q[0]


@holds_off_exit
def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`fp8_mqa_logits` as DeepGEMM has had it since 2026, with `q` as (FP8 queries, None)."""
    queries = _fp8_queries(q, logits_dtype)
    return fp8_mqa_logits(
        queries, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, max_seqlen_k
    ).to(logits_dtype)


@holds_off_exit
def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """The same for `fp8_paged_mqa_logits`."""
    return fp8_paged_mqa_logits(
        _fp8_queries(q, logits_dtype),
        kv_cache,
        weights,
        context_lens,
        block_table,
        schedule_meta,
        max_context_len,
        clean_logits,
        indices,
    ).to(logits_dtype)


@holds_off_exit
def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each query's `sparse_count` best positions, best first and padded with -1, and their scores.

    Lengths are running totals with the layout TND, and plain lengths with the others.
    """
    for name, window in (("pre_tokens", pre_tokens), ("next_tokens", next_tokens)):
        if window != _UNLIMITED:
            raise wrong(name, "its default, 2**63 - 1", window)
    call = Call("query", query)
    indices, values = call.run(
        _core.Operators.lightning_indexer,
        call.array("query", query),
        call.cache("key", key),
        call.array("weights", weights),
        optional(call.array, "actual_seq_lengths_query", actual_seq_lengths_query),
        optional(call.array, "actual_seq_lengths_key", actual_seq_lengths_key),
        optional(call.array, "block_table", block_table),
        text("layout_query", layout_query),
        text("layout_key", layout_key),
        integer("sparse_count", sparse_count),
        integer("sparse_mode", sparse_mode),
        flag("return_value", return_value),
    )
    return indices, values


npu_lightning_indexer = lightning_indexer
