"""The fused indexer and sparse attention of `torch_npu`, where they prove to be right.

The calls follow the schemas in torch_npu 2.14. Rows come as running totals with an entry for each
sequence, keys as plain lengths, and indices as positions that the kernel looks up in the table.
"""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from abyssal._torch import attention, indexer
from abyssal._torch.cache import Cache, Record, Spec
from abyssal._torch.paging import PAGE_TOKENS, SPARE_PAGES
from abyssal._torch.plan import Group, Plan
from abyssal._torch.shapes import Shapes
from abyssal._torch.sight import Sight

# Of a row's largest score, or its attention's size. Each rounding to BF16 costs up to 2^-8.
TOLERANCE = 2.0**-5

_INDEXER, _ATTENTION = "npu_lightning_indexer", "npu_sparse_flash_attention"
_BOTTOM_RIGHT_CAUSAL = 3
_ABSORBED_MLA = 2
_LATENT = Spec(Record.LATENT, "bf16", 1, 512, 64)
_INDEX = Spec(Record.INDEX_KEY, "bf16", 1, 128, 0)


class Ascend:
    def __init__(self, vendor: ModuleType, device: torch.device) -> None:
        self._vendor = vendor
        self._device = device
        self._verdicts: dict[tuple[str, int, int], bool] = {}

    def can_select(self, cache: Cache, heads: int, top_k: int, may_check: bool) -> bool:
        fits = (
            cache.spec == _INDEX
            and heads <= 64
            and (top_k <= 2048 or top_k in range(0, 8193, 1024))
        )
        return fits and self._is_sound(_INDEXER, heads, top_k, may_check)

    def can_attend(self, cache: Cache, heads: int, top_k: int, may_check: bool) -> bool:
        fits = cache.spec == _LATENT and heads <= 128 and heads.bit_count() == 1
        return fits and self._is_sound(_ATTENTION, heads, top_k, may_check)

    def select(
        self,
        cache: Cache,
        sight: Sight,
        queries: torch.Tensor,
        head_weights: torch.Tensor,
        top_k: int,
    ) -> torch.Tensor:
        """As `indexer.select`, but in any order."""
        totals, lengths, table = sight.totals_and_lengths
        results = self._vendor.npu_lightning_indexer(
            _packed(queries),
            _paged(cache.main.codes),
            _packed(head_weights),
            actual_seq_lengths_query=totals,
            actual_seq_lengths_key=lengths,
            block_table=table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=top_k,
            sparse_mode=_BOTTOM_RIGHT_CAUSAL,
        )
        return results[0].view(*sight.shape, top_k)

    def attend_selected(
        self,
        cache: Cache,
        sight: Sight,
        queries: Sequence[torch.Tensor],
        scale: float,
        positions: torch.Tensor,
    ) -> torch.Tensor:
        totals, lengths, table = sight.totals_and_lengths
        latents = _paged(cache.main.codes)
        results = self._vendor.npu_sparse_flash_attention(
            _packed(queries[0]),
            latents,
            latents,
            positions.flatten(0, 1)[:, None].int().contiguous(),
            scale,
            block_table=table,
            actual_seq_lengths_query=totals,
            actual_seq_lengths_kv=lengths,
            query_rope=_packed(queries[1]),
            key_rope=_paged(cache.rotary.codes),
            sparse_block_size=1,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=_BOTTOM_RIGHT_CAUSAL,
            attention_mode=_ABSORBED_MLA,
        )
        return results[0].unflatten(0, sight.shape).float()

    def check(self) -> list[dict[str, Any]]:
        """For `abyssal check`: the operators that are there, at V3.2's sizes."""
        errors = {
            name: self._error_of(name, heads, 2048)
            for name, heads in ((_INDEXER, 64), (_ATTENTION, 128))
            if hasattr(self._vendor, name)
        }
        common = {"kernels": "torch_npu", "cases": 1, "tolerance": TOLERANCE}
        return [
            common | {"operation": name, "error": error, "passed": error <= TOLERANCE}
            for name, error in errors.items()
        ]

    def _error_of(self, name: str, heads: int, top_k: int) -> float:
        """The operator's worst distance from the plain path. It is infinite if it refuses."""
        trial = _Trial(top_k, self._device)
        measure = trial.selection_error if name == _INDEXER else trial.attention_error
        try:
            errors = [measure(self, group, heads) for group in trial.groups]
        except (RuntimeError, TypeError, IndexError) as error:
            print(f"torch_npu.{name}:", *str(error).splitlines()[:1], file=sys.stderr)
            return float("inf")
        return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())

    def _is_sound(self, name: str, heads: int, top_k: int, may_check: bool) -> bool:
        key = name, heads, top_k
        if may_check and key not in self._verdicts and hasattr(self._vendor, name):
            self._verdicts[key] = self._error_of(*key) <= TOLERANCE
            if not self._verdicts[key]:
                print(f"torch_npu.{name} failed its check, and is not used.", file=sys.stderr)
        return self._verdicts.get(key, False)


def _packed(rows: torch.Tensor) -> torch.Tensor:
    return rows.flatten(0, 1).bfloat16().contiguous()


def _paged(slots: torch.Tensor) -> torch.Tensor:
    return slots.unflatten(0, (-1, PAGE_TOKENS))


class _Trial:
    """Decode rows, drafts, a padded and a full prompt, around top-k, with pages out of order."""

    def __init__(self, top_k: int, device: torch.device) -> None:
        self._top_k = top_k
        self._generator = torch.Generator().manual_seed(0)
        self._device = device
        segments, row, pages = [], 0, 0
        for cached, rows in (
            (2 * top_k + 70, 3),
            (top_k // 2, 1),
            (2 * top_k, 11),
            (0, 1),
            (top_k - 1, 16),
        ):
            count = -(-(cached + rows) // PAGE_TOKENS)
            table = np.arange(pages, pages + count, dtype=np.int32)[::-1]
            segments.append((row, rows, cached, table.tobytes(), b""))
            row, pages = row + rows, pages + count
        plan = Plan(segments, Shapes([8, 16, row], [pages], pages * PAGE_TOKENS, device))
        self.groups = plan.groups((0, len(segments)), only_prompts=False)
        self._rows = row
        self._slots = (pages + SPARE_PAGES) * PAGE_TOKENS

    def selection_error(self, fused: Ascend, group: Group, heads: int) -> torch.Tensor:
        """Near ties may go either way, so it compares the scores of what was chosen."""
        cache = self._cache(_INDEX)
        operands = (
            group.take(self._random(self._rows, heads, 128)),
            group.take(self._random(self._rows, heads)),
        )
        sight = group.sight(cache.paging)
        scores = torch.cat(
            [indexer.score(cache, sight, each, *operands) for each in sight.blocks], -1
        )

        def ranked(select: Callable[..., torch.Tensor]) -> torch.Tensor:
            chosen = self._real(group, select(cache, sight, *operands, self._top_k)).long()
            places = torch.arange(self._top_k, device=self._device)
            wanted = places < self._real(group, sight.visible)
            own = self._real(group, scores).gather(-1, chosen.clamp(0, scores.shape[-1] - 1))
            legal = (chosen >= 0) & (chosen < self._real(group, sight.visible))
            own = own.masked_fill(~legal, torch.nan).masked_fill(~wanted, 0)
            repeats = chosen.masked_fill(~wanted, -1).sort().values
            is_repeated = ((repeats.diff() == 0) & (repeats[:, 1:] >= 0)).any(-1, keepdim=True)
            return own.sort().values.masked_fill(is_repeated, torch.nan)

        expected = ranked(indexer.select)
        size = expected.abs().amax(-1, keepdim=True).clamp(min=1)
        return ((ranked(fused.select) - expected).abs() / size).max()

    def attention_error(self, fused: Ascend, group: Group, heads: int) -> torch.Tensor:
        cache = self._cache(_LATENT)
        queries = [group.take(self._random(self._rows, heads, width)) for width in (512, 64)]
        sight = group.sight(cache.paging)
        scale = 1 / 16
        step = (sight.visible // self._top_k).clamp(min=1)
        positions = attention.selected_positions(
            sight, torch.arange(self._top_k, device=self._device) * step
        )
        plain = attention.attend_selected(
            cache, sight, [part * scale for part in queries], positions
        ).mean()
        expected = self._real(group, plain)
        actual = self._real(group, fused.attend_selected(cache, sight, queries, scale, positions))
        return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()

    @staticmethod
    def _real(group: Group, results: torch.Tensor) -> torch.Tensor:
        return results.flatten(0, 1)[: group.real_rows]

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).bfloat16().float().to(self._device)

    def _cache(self, spec: Spec) -> Cache:
        cache = Cache(spec, self._slots, self._device)
        for part in (cache.main, cache.rotary):
            part.codes.copy_(self._random(*part.codes.shape))
        return cache
