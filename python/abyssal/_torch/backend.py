"""The methods of src/backend/device.h and operations.h, which have their contracts.

python/bindings/torch_backend.cpp calls them. Tensors are [rows, heads, width], or None if empty.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abyssal._torch import attention, distributed, experts, indexer, weights
from abyssal._torch.ascend import Ascend
from abyssal._torch.cache import PAGE_TOKENS, SPARE_PAGES, Cache, Spec
from abyssal._torch.experts import Experts, Mlp
from abyssal._torch.memory import PIECE, Buffer
from abyssal._torch.plan import Group, Plan, Shapes, rehearsals
from abyssal._torch.weights import Weights


class Backend:
    _shapes: Shapes
    _plan: Plan

    def __init__(
        self,
        device: torch.device,
        row_buckets: Sequence[int],
        page_buckets: Sequence[int],
        warm_up: bool,
        fused: Ascend | None,
    ) -> None:
        self._device = device
        self._module: Any = getattr(torch, device.type, None)  # Such as `torch.npu`.
        self._own = () if device.index is None else (device,)  # Gaudi's functions take none.
        self._row_buckets = row_buckets
        self._page_buckets = page_buckets
        self._warm_up = warm_up
        self._fused = fused
        self._is_warming = False
        self._rehearsed: set[object] = set()

    def name(self) -> str:
        return f"torch {self._device.type}"

    def row_buckets(self) -> Sequence[int]:
        return self._row_buckets

    def warms_up(self) -> bool:
        return self._warm_up

    def set_warming(self, on: bool) -> None:
        self._is_warming = on

    def synchronize(self) -> None:
        if self._device.type != "cpu" and hasattr(self._module, "synchronize"):
            self._module.synchronize(*self._own)

    # Memory.

    def free_bytes(self) -> int | None:
        """None for a device that uses RAM."""
        if not hasattr(self._module, "mem_get_info"):
            return None
        if hasattr(self._module, "empty_cache"):
            self._module.empty_cache()  # What an earlier model left would count as used.
        return int(self._module.mem_get_info(*self._own)[0])

    def scratch_bytes(self, rows: int, widths: int) -> int:
        """An estimate: a few copies of the largest piece, and of each row's activations."""
        return 4 * (6 * PIECE + 8 * rows * widths)

    def reserve(self, rows: int, context: int) -> None:
        sizes = [size for size in self._row_buckets if size < rows] + [rows]
        self._shapes = Shapes(sizes, self._page_buckets, context // PAGE_TOKENS, self._device)

    def allocate(self, size: int) -> Buffer:
        return Buffer(size, self._device)

    def upload(self, host: memoryview, place: tuple[Buffer, int]) -> None:
        _words_at(place, host).copy_(torch.frombuffer(host, dtype=torch.int32))

    def download(self, place: tuple[Buffer, int], host: memoryview) -> None:
        torch.frombuffer(host, dtype=torch.int32).copy_(_words_at(place, host))

    def load(
        self, codes: memoryview, scales: memoryview | None, layout: tuple[Any, ...], precise: bool
    ) -> Weights:
        return weights.load(codes, scales, weights.Layout(*layout), precise, self._device)

    def list_experts(self, routed: list[Mlp]) -> Experts:
        return Experts(routed)

    def make_cache(self, spec: tuple[Any, ...], pages: int) -> Cache:
        return Cache(Spec(*spec), (pages + SPARE_PAGES) * PAGE_TOKENS, self._device)

    def record_bytes(self, spec: tuple[Any, ...]) -> int:
        token = Cache(Spec(*spec), 1, torch.device("cpu"))
        return token.main.nbytes + token.rotary.nbytes

    # Rows by themselves.

    def embed(self, table: Weights, tokens: Tensor, out: Tensor) -> None:
        rows = table.map(lambda tensor: tensor.index_select(1, tokens.flatten().clamp(min=0)))
        out.copy_(rows.values(torch.float32).transpose(0, 1).masked_fill(tokens < 0, 0))

    def gather_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(x.index_select(0, rows.flatten()))

    def add(self, x: Tensor, factor: float, total: Tensor) -> None:
        total.copy_(total.add(x, alpha=factor))

    def silu_multiply(self, gate: Tensor, up: Tensor) -> None:
        gate.copy_(functional.silu(gate) * up)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor) -> None:
        out.copy_(x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        x.copy_(functional.layer_norm(x, x.shape[-1:], weight[0, 0], bias[0, 0], epsilon))

    def hadamard(self, x: Tensor) -> None:
        size = x.shape[-1] & -x.shape[-1]
        x.copy_((x.unflatten(-1, (-1, size)) @ _hadamard_matrix(size, self._device)).flatten(-2))

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool) -> None:
        cosines, sines = angles.chunk(2, -1)
        pair_axis = -1 if interleaved else -2
        u, v = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
        turned = torch.stack((u * cosines - v * sines, u * sines + v * cosines), pair_axis)
        x.copy_(turned.flatten(-2))

    def linear(self, x: Tensor, weight: Weights, out: Tensor) -> None:
        out.copy_(weight.multiply(x.transpose(0, 1)).transpose(0, 1))

    def mlp(self, x: Tensor, mlp: Mlp, out: Tensor) -> None:
        out.copy_(experts.run_mlp(x.transpose(0, 1), mlp).transpose(0, 1))

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        router: tuple[Any, ...],
        chosen: Tensor,
        shares: Tensor,
    ) -> None:
        results = experts.route(logits, bias, experts.Router(*router), chosen.shape[-1])
        chosen.copy_(results[0])
        shares.copy_(results[1])

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        shares: Tensor,
        routed: Experts,
        first_expert: int,
        shared: Mlp | None,
        out: Tensor,
    ) -> None:
        total = routed.run(x[:, 0], chosen[:, 0] - first_expert, shares[:, 0])
        if shared is not None:
            total += experts.run_mlp(x.transpose(0, 1), shared)[0]
        out.copy_(total[:, None])

    # The cache.

    def prepare(self, segments: list[tuple[int, int, int, bytes]]) -> None:
        self._plan = Plan(segments, self._shapes)

    def write_cache(self, cache: Cache, first: Tensor, second: Tensor | None) -> None:
        cache.write(self._plan.slots[: len(first)], first, second)

    def attend(
        self,
        cache: Cache,
        segments: tuple[int, int],
        first: Tensor,
        second: Tensor | None,
        scale: float,
        selection: Tensor | None,
        out: Tensor,
        max_and_lse: Tensor | None,
    ) -> None:
        parts = [first] if second is None else [first, second]

        def summary(group: Group) -> Tensor:
            queries = [group.take(part) * scale for part in parts]
            if selection is None:
                return attention.attend(cache, group, queries, max_and_lse=True)
            positions = attention.selected_positions(group, group.take(selection)[:, :, 0])
            return attention.attend_selected(cache, group, queries, positions, max_and_lse=True)

        def dense(group: Group) -> Tensor:
            return attention.attend(cache, group, [group.take(part) * scale for part in parts])

        def sparse(group: Group) -> Tensor:
            positions = attention.selected_positions(group, group.take(selection)[:, :, 0])
            queries = [group.take(part) for part in parts]
            heads, top_k = out.shape[1], positions.shape[-1]
            if self._fused and self._fused.can_attend(cache, heads, top_k, self._is_warming):
                return self._fused.attend_selected(cache, group, queries, scale, positions)
            return attention.attend_selected(
                cache, group, [each * scale for each in queries], positions
            )

        if max_and_lse is not None:  # First, since `out` may be the queries.
            self._for_each_group(segments, summary, max_and_lse)
        self._for_each_group(segments, dense if selection is None else sparse, out)

    def attend_expanded(
        self,
        cache: Cache,
        segments: tuple[int, int],
        first: Tensor,
        second: Tensor,
        scale: float,
        key_up: Weights,
        value_up: Weights,
        out: Tensor,
    ) -> None:
        def expanded(group: Group) -> Tensor:
            queries = [group.take(part) * scale for part in (first, second)]
            return attention.attend_expanded(cache, group, queries, key_up, value_up)

        self._for_each_group(segments, expanded, out, only_prompts=True)

    def select(
        self,
        cache: Cache,
        segments: tuple[int, int],
        queries: Tensor,
        head_weights: Tensor,
        out: Tensor,
    ) -> None:
        heads, top_k = queries.shape[1], out.shape[-1]
        fused = self._fused
        fits = fused and fused.can_select(cache, heads, top_k, self._is_warming)
        select = fused.select if fused and fits else indexer.select

        def selection(group: Group) -> Tensor:
            operands = group.take(queries), group.take(head_weights)[:, :, 0]
            return select(cache, group, *operands, top_k)[:, :, None]

        self._for_each_group(segments, selection, out)

    def _for_each_group(
        self,
        segments: tuple[int, int],
        work: Callable[[Group], Tensor],
        out: Tensor,
        only_prompts: bool = False,
    ) -> None:
        # Every layer has the same shapes, so one rehearses for all.
        if self._is_warming and (key := (work.__name__, len(out))) not in self._rehearsed:
            self._rehearsed.add(key)
            for group in rehearsals(len(out), only_prompts, self._shapes):
                group.put(work(group), out)
        for group in self._plan.groups(segments, only_prompts):
            group.put(work(group), out)

    # Other ranks.

    all_reduce = staticmethod(distributed.all_reduce)
    gather = staticmethod(distributed.gather)


def _words_at(place: tuple[Buffer, int], host: memoryview) -> Tensor:
    buffer, offset = place
    return buffer.words[offset : offset + len(host) // 4]


@functools.cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return (torch.tensor(signs, dtype=torch.float32) * size**-0.5).to(device)
