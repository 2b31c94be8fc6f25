"""Chooses each row's experts, and weighs them. Logits are [rows, 1, experts]."""

import enum
from typing import NamedTuple

import torch
from torch.nn import functional

from abyssal._torch.top_k import compact, places_of_best

_LARGEST = torch.finfo(torch.float32).max


class Scoring(enum.IntEnum):
    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


class Router(NamedTuple):
    scoring: int
    groups: int
    groups_kept: int
    keys_per_group_score: int
    normalize: bool
    scale: float


def route(
    logits: torch.Tensor, bias: torch.Tensor | None, router: Router, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The chosen experts and their weights, both [rows, 1, count]."""
    scores = score(logits, router)
    keys = _rankable(scores if bias is None else scores + bias)
    if router.groups_kept < router.groups:
        grouped = keys.unflatten(-1, (router.groups, -1))
        group_scores = _rankable(grouped.topk(router.keys_per_group_score).values.sum(-1))
        is_out = places_of_best(group_scores, router.groups_kept) == router.groups_kept
        keys = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(-2)
    numbers = torch.arange(keys.shape[-1], dtype=torch.int32, device=keys.device).expand_as(keys)
    chosen = compact(numbers, places_of_best(keys, count), count, 0).long()
    if bias is not None:  # A damaged bias must reach the logits.
        scores = torch.where(bias.isnan(), bias, scores)
    return chosen, weigh(scores, chosen, router)


def score(logits: torch.Tensor, router: Router) -> torch.Tensor:
    if router.scoring == Scoring.SQRT_SOFTPLUS:
        return functional.softplus(logits).sqrt()
    return logits.sigmoid() if router.scoring == Scoring.SIGMOID else logits.softmax(-1)


def weigh(scores: torch.Tensor, chosen: torch.Tensor, router: Router) -> torch.Tensor:
    weights = scores.gather(-1, chosen)
    if router.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * router.scale


def _rankable(keys: torch.Tensor) -> torch.Tensor:
    return keys.nan_to_num(_LARGEST)
