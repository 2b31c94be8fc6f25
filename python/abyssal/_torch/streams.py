"""Hyper-connections. Streams are [rows, n, hidden], and a mix is [rows, n | n | n * n]."""

from typing import NamedTuple

import torch
from torch.nn import functional


class Spec(NamedTuple):
    iterations: int
    epsilon: float
    norm_epsilon: float


def weigh(
    streams: torch.Tensor,
    projection: torch.Tensor,
    scale: torch.Tensor,
    base: torch.Tensor,
    spec: Spec,
) -> torch.Tensor:
    """`scale` has a number for each part of the mix, and `base` one for each column."""
    n, whole = streams.shape[1], streams.flatten(1)
    norm = (whole.square().mean(-1, keepdim=True) + spec.norm_epsilon).rsqrt()
    raw = functional.linear(whole, projection) * norm

    def part(index: int, columns: slice) -> torch.Tensor:
        return torch.addcmul(base[columns], raw[:, columns], scale[index : index + 1])

    reading = part(0, slice(n)).sigmoid() + spec.epsilon
    if len(base) == n:
        return reading
    writing = 2 * part(1, slice(n, 2 * n)).sigmoid()
    carry = _sinkhorn(part(2, slice(2 * n, None)).unflatten(1, (n, n)), spec)
    return torch.cat((reading, writing, carry.flatten(1)), 1)


def _sinkhorn(logits: torch.Tensor, spec: Spec) -> torch.Tensor:
    matrix = logits.softmax(-1) + spec.epsilon
    # Columns and rows in turn. The softmax was the first round's pass over the rows.
    for axis in ([-1, -2] * spec.iterations)[1:]:
        matrix /= matrix.sum(axis, keepdim=True).add_(spec.epsilon)
    return matrix


def read(streams: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
    """[rows, 1, hidden]."""
    return mix[:, None, : streams.shape[1]] @ streams


def write(branch: torch.Tensor, mix: torch.Tensor, streams: torch.Tensor) -> torch.Tensor:
    """The new streams, from a branch of [rows, 1, hidden]."""
    n = streams.shape[1]
    carried = mix[:, 2 * n :].unflatten(1, (n, n)).mT @ streams
    return carried.addcmul_(mix[:, n : 2 * n, None], branch)


def recall(
    memory: torch.Tensor, weights: torch.Tensor, epsilon: float, streams: torch.Tensor
) -> torch.Tensor:
    """The new streams, from Engram's [rows, n keys | value, hidden] and weights of [n, hidden]."""
    keys, value = memory[:, :-1], memory[:, -1:]
    match = (streams * weights * keys).sum(-1, keepdim=True) * streams.shape[-1] ** -0.5
    for each in (streams, keys):
        match *= (each.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    root = match.abs().clamp(min=1e-6).sqrt()
    return torch.addcmul(streams, torch.where(match < 0, -root, root).sigmoid(), value)
