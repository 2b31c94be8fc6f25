"""The engine's attention and indexer kernels, on PyTorch's CPU tensors.

The names, signatures and layouts are those of FlashMLA, DeepGEMM and Ascend's lightning indexer, so
a caller changes only the import. docs/operators.md gives the shapes. Tensors are read where they
lie, by `torch.get_num_threads()` threads. A wrong argument raises an `abyssal.Error` naming it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from abyssal import _core
from abyssal._arguments import flag, integer, number, optional, text, wrong
from abyssal._errors import Error
from abyssal._fair_lock import FairLock
from abyssal._options import make_options

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mla_metadata",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "lightning_indexer",
    "npu_lightning_indexer",
]

_Result = TypeVar("_Result")

_UNLIMITED = 2**63 - 1
_per_thread = threading.local()


@dataclass
class FlashMLASchedMeta:
    """Empty: on a CPU, each call shares its work out as it runs. So it never goes stale."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Ignores its arguments, as FlashMLA's has since 2026, so callers of either form work."""
    return FlashMLASchedMeta(), None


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
    extra_k_cache: None = None,
    extra_indices_in_kvcache: None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: None = None,
) -> tuple[Tensor, Tensor]:
    """MLA over a paged cache: all of each sequence, or with `indices` the slots that it lists.

    Returns out [batch, s_q, h_q, 512], and lse [batch, h_q, s_q] as a natural logarithm.
    """
    for name, extra in (
        ("extra_k_cache", extra_k_cache),
        ("extra_indices_in_kvcache", extra_indices_in_kvcache),
        ("extra_topk_length", extra_topk_length),
    ):
        if extra is not None:
            raise Error(f"{name} must be None: DeepSeek V4's second cache is not supported")
    out, lse = _call(
        _core.Operators.flash_mla_with_kvcache,
        _array("q", q),
        _array("k_cache", k_cache),
        optional(_array, "block_table", block_table),
        optional(_array, "cache_seqlens", cache_seqlens),
        integer("head_dim_v", head_dim_v),
        optional(number, "softmax_scale", softmax_scale),
        flag("causal", causal),
        flag("is_fp8_kvcache", is_fp8_kvcache),
        optional(_array, "indices", indices),
        optional(_array, "attn_sink", attn_sink),
        optional(_array, "topk_length", topk_length),
    )
    return out.to_torch(), lse.to_torch()


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """MLA of each query over the rows of `kv` that `indices` lists.

    Returns out [s_q, h_q, 512], then max_logits and lse [s_q, h_q], as natural logarithms.
    """
    out, max_logits, lse = _call(
        _core.Operators.flash_mla_sparse_fwd,
        _array("q", q),
        _array("kv", kv),
        _array("indices", indices),
        number("sm_scale", sm_scale),
        integer("d_v", d_v),
        optional(_array, "attn_sink", attn_sink),
        optional(_array, "topk_length", topk_length),
    )
    return out.to_torch(), max_logits.to_torch(), lse.to_torch()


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
    logits = _call(
        _core.Operators.fp8_mqa_logits,
        _array("q", q),
        (_array("kv[0]", kv[0]), _array("kv[1]", kv[1])),
        _array("weights", weights),
        _array("cu_seq_len_k_start", cu_seq_len_k_start),
        _array("cu_seq_len_k_end", cu_seq_len_k_end),
        flag("clean_logits", clean_logits),
        integer("max_seqlen_k", max_seqlen_k),
    )
    return logits.to_torch()


def get_num_sms() -> int:
    """The threads, for callers that size a schedule by it."""
    return int(torch.get_num_threads())


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """DeepGEMM's schedule, [num_sms + 1, 2]. The CPU kernels take it and don't need it."""
    schedule = _core.get_paged_mqa_logits_metadata(
        _array("context_lens", context_lens),
        integer("block_kv", block_kv),
        integer("num_sms", num_sms),
    )
    return schedule.to_torch()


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
    logits = _call(
        _core.Operators.fp8_paged_mqa_logits,
        _array("q", q),
        _array("kv_cache", kv_cache),
        _array("weights", weights),
        _array("context_lens", context_lens),
        _array("block_table", block_table),
        optional(_array, "schedule_meta", schedule_meta),
        integer("max_context_len", max_context_len),
        flag("clean_logits", clean_logits),
    )
    return logits.to_torch()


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
    indices, values = _call(
        _core.Operators.lightning_indexer,
        _array("query", query),
        _array("key", key),
        _array("weights", weights),
        optional(_array, "actual_seq_lengths_query", actual_seq_lengths_query),
        optional(_array, "actual_seq_lengths_key", actual_seq_lengths_key),
        optional(_array, "block_table", block_table),
        text("layout_query", layout_query),
        text("layout_key", layout_key),
        integer("sparse_count", sparse_count),
        integer("sparse_mode", sparse_mode),
        flag("return_value", return_value),
    )
    return indices.to_torch(), values.to_torch()


npu_lightning_indexer = lightning_indexer


def _call(method: Callable[..., _Result], *arguments: object) -> _Result:
    """Each calling thread has its own `Operators`, since one serves one caller at a time."""
    setting = (torch.get_num_threads(), os.environ.get("ABYSSAL_ISA"))
    if getattr(_per_thread, "setting", None) != setting:
        _per_thread.operators = _core.Operators(make_options(threads=setting[0]))
        _per_thread.lock = FairLock()
        _per_thread.setting = setting
    with _per_thread.lock.turn():
        return method(_per_thread.operators, *arguments)


def _array(name: str, tensor: object) -> _core.Array:
    """A view, which is valid while the caller holds the tensor."""
    if not isinstance(tensor, Tensor):
        raise wrong(name, "a torch tensor", type(tensor))
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise Error(
            f"{name} must be a plain tensor on the CPU, not {tensor.layout} on {tensor.device}"
        )
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in _core.DType.__members__:
        raise Error(f"{name} has dtype {dtype}, which no operator takes (integers are int32)")
    return _core.Array(tensor.data_ptr(), _core.DType[dtype], tensor.shape, tensor.stride())
