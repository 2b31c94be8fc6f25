"""The methods of src/backend/device.h and operations.h, which have their contracts.

python/bindings/torch_backend.cpp calls them. Tensors are [rows, heads, width], or None if empty.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from abyssal._torch import (
    attention,
    candidates,
    compressor,
    distributed,
    experts,
    indexer,
    router,
    streams,
    weights,
)
from abyssal._torch.ascend import Ascend
from abyssal._torch.cache import Cache, Spec
from abyssal._torch.experts import Experts, Mlp
from abyssal._torch.memory import PIECE, Buffer
from abyssal._torch.paging import SPARE_PAGES, Paging
from abyssal._torch.plan import Batch, Group, Plan, rehearsals
from abyssal._torch.shapes import Shapes
from abyssal._torch.softmax import Softmax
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
        self._shapes = Shapes(sizes, self._page_buckets, context, self._device)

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
        own = _spec_of(*spec)
        return Cache(own, (pages + SPARE_PAGES) * own.paging.page_records, self._device)

    def record_bytes(self, spec: tuple[Any, ...]) -> int:
        token = Cache(_spec_of(*spec), 1, torch.device("cpu"))
        return token.main.nbytes + token.rotary.nbytes

    # Rows by themselves.

    def embed(self, table: Weights, tokens: Tensor, out: Tensor) -> None:
        rows = table.map(lambda tensor: tensor.index_select(1, tokens.flatten().clamp(min=0)))
        out.copy_(rows.values(torch.float32).transpose(0, 1).masked_fill(tokens < 0, 0))

    def gather_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        out.copy_(x.index_select(0, rows.flatten()))

    def add(self, x: Tensor, factor: float, total: Tensor) -> None:
        total.copy_(total.add(x, alpha=factor))

    def silu_multiply(self, gate: Tensor, up: Tensor, limit: float) -> None:
        gate.copy_(experts.swiglu(gate, up, limit))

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
        spec: tuple[Any, ...],
        chosen: Tensor,
        shares: Tensor,
    ) -> None:
        results = router.route(logits, bias, router.Router(*spec), chosen.shape[-1])
        chosen.copy_(results[0])
        shares.copy_(results[1])

    def route_by_token(
        self,
        logits: Tensor,
        table: Tensor,
        tokens: Tensor,
        spec: tuple[Any, ...],
        chosen: Tensor,
        shares: Tensor,
    ) -> None:
        own = router.Router(*spec)
        chosen.copy_(table.index_select(0, tokens.flatten()))
        shares.copy_(router.weigh(router.score(logits, own), chosen.long(), own))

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

    def weigh_streams(
        self,
        x: Tensor,
        projection: Tensor,
        scale: Tensor,
        base: Tensor,
        spec: tuple[Any, ...],
        mix: Tensor,
    ) -> None:
        own = streams.Spec(*spec)
        mix.copy_(streams.weigh(x, projection[:, 0], scale[0, 0], base[0, 0], own)[:, None])

    def read_streams(self, x: Tensor, mix: Tensor, out: Tensor) -> None:
        out.copy_(streams.read(x, mix[:, 0]))

    def write_streams(self, branch: Tensor, mix: Tensor, x: Tensor) -> None:
        x.copy_(streams.write(branch, mix[:, 0], x))

    def recall(self, memory: Tensor, weight: Tensor, epsilon: float, x: Tensor) -> None:
        x.copy_(streams.recall(memory, weight[:, 0], epsilon, x))

    # The cache.

    def prepare(self, batch: Batch) -> None:
        self._plan = Plan(batch, self._shapes)

    def write_cache(self, cache: Cache, first: Tensor, second: Tensor | None) -> None:
        cache.write(self._plan.slots(cache.paging)[: len(first)], first, second)

    def compress(self, cache: Cache, inputs: Tensor, bias: Tensor, out: Tensor) -> None:
        pooling = self._plan.pooling(cache.paging, len(bias))
        pieces = [pooling.rehearsal()] * self._is_warming + pooling.pieces
        entries = compressor.compress(cache, pieces, inputs[:, 0], bias[:, 0], out.shape[-1])
        cache.write(pooling.slots[: len(inputs)], inputs, None)
        out.copy_(entries[:, None])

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

        def softmax(group: Group) -> Softmax:
            queries = [group.take(part) * scale for part in parts]
            return _attend_plainly(cache, group, queries, selection)

        def summary(group: Group) -> Tensor:
            return softmax(group).max_and_lse()

        def mean(group: Group) -> Tensor:
            if selection is None or not self._fused:
                return softmax(group).mean()
            if not self._fused.can_attend(
                cache, out.shape[1], selection.shape[-1], self._is_warming
            ):
                return softmax(group).mean()
            sight = group.sight(cache.paging)
            positions = attention.selected_positions(sight, group.take(selection)[:, :, 0])
            queries = [group.take(part) for part in parts]
            return self._fused.attend_selected(cache, sight, queries, scale, positions)

        if max_and_lse is not None:  # First, since `out` may be the queries.
            self._for_each_group(cache, segments, summary, max_and_lse, selection is not None)
        self._for_each_group(cache, segments, mean, out, selection is not None)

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
            sight = group.sight(cache.paging)
            queries = [group.take(part) * scale for part in (first, second)]
            return attention.attend_expanded(cache, sight, queries, key_up, value_up).mean()

        self._for_each_group(cache, segments, expanded, out, only_prompts=True)

    def attend_windowed(
        self,
        window: Cache,
        entries: Cache | None,
        segments: tuple[int, int],
        first: Tensor,
        second: Tensor | None,
        scale: float,
        selection: Tensor | None,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        whole = first if second is None else torch.cat((first, second), -1)

        def windowed(group: Group) -> Tensor:
            queries = group.take(whole).mul_(scale)
            softmax = attention.attend_window(window, group.sight(window.paging), queries)
            if entries is not None:
                softmax.merge(_attend_plainly(entries, group, [queries], selection))
            return softmax.mean(None if sinks is None else sinks.mT)

        self._for_each_group(entries or window, segments, windowed, out, selection is not None)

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
            return select(cache, group.sight(cache.paging), *operands, top_k)[:, :, None]

        self._for_each_group(cache, segments, selection, out)

    def select_with_candidates(
        self,
        cache: Cache,
        segments: tuple[int, int],
        queries: Tensor,
        head_weights: Tensor,
        blocks: Tensor,
        block_keys: int,
        out: Tensor,
    ) -> None:
        """The first level of `select_in_levels`."""
        top_k, count = out.shape[-1], blocks.shape[-1]

        def first_level(group: Group) -> Tensor:
            sight = group.sight(cache.paging)
            operands = group.take(queries), group.take(head_weights)[:, :, 0]
            lists = candidates.choose(cache, sight, *operands, top_k, count, block_keys)
            return torch.cat(lists, -1)[:, :, None]

        both = torch.cat((out, blocks), -1)
        self._for_each_group(cache, segments, first_level, both)
        out.copy_(both[..., :top_k])
        blocks.copy_(both[..., top_k:])

    def select_among_candidates(
        self,
        cache: Cache,
        segments: tuple[int, int],
        queries: Tensor,
        head_weights: Tensor,
        blocks: Tensor,
        block_keys: int,
        out: Tensor,
    ) -> None:
        """The second level."""
        top_k = out.shape[-1]

        def second_level(group: Group) -> Tensor:
            sight = group.sight(cache.paging)
            operands = cache, sight, group.take(queries), group.take(head_weights)[:, :, 0], top_k
            # Rows that keep every block can share their keys, where others need a copy each.
            if sight.most_visible <= blocks.shape[-1] * block_keys and not self._is_warming:
                return indexer.select(*operands)[:, :, None]
            given = group.take(blocks)[:, :, 0]
            return candidates.select_among(*operands, given, block_keys)[:, :, None]

        if self._is_warming:
            self.select(cache, segments, queries, head_weights, out)
        self._for_each_group(cache, segments, second_level, out)

    def _for_each_group(
        self,
        cache: Cache,
        segments: tuple[int, int],
        work: Callable[[Group], Tensor],
        out: Tensor,
        is_sparse: bool = False,
        only_prompts: bool = False,
    ) -> None:
        # Layers with one kind of cache have the same shapes, so one rehearses for all.
        key = work.__name__, cache.spec, is_sparse, len(out)
        if self._is_warming and key not in self._rehearsed:
            self._rehearsed.add(key)
            for group in rehearsals(len(out), only_prompts, cache.paging, self._shapes):
                group.put(work(group), out)
        for group in self._plan.groups(segments, only_prompts):
            group.put(work(group), out)

    # Other ranks.

    all_reduce = staticmethod(distributed.all_reduce)
    gather = staticmethod(distributed.gather)


def _spec_of(record: int, name: str, groups: int, first: int, second: int, *paging: Any) -> Spec:
    return Spec(record, name, groups, first, second, Paging(*paging))


def _attend_plainly(
    cache: Cache, group: Group, queries: Sequence[Tensor], selection: Tensor | None
) -> Softmax:
    sight = group.sight(cache.paging)
    if selection is None:
        return attention.attend(cache, sight, queries)
    positions = attention.selected_positions(sight, group.take(selection)[:, :, 0])
    return attention.attend_selected(cache, sight, queries, positions)


def _words_at(place: tuple[Buffer, int], host: memoryview) -> Tensor:
    buffer, offset = place
    return buffer.words[offset : offset + len(host) // 4]


@functools.cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    return (torch.tensor(signs, dtype=torch.float32) * size**-0.5).to(device)
