"""The operators' definitions in float64, their published tolerances, and caches to try them on."""

import math

import torch

FP8 = torch.float8_e4m3fn
NO_PAGE = 2147480000  # What FlashMLA's tests leave in the unused entries of a block table.


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def dissimilarity(actual, expected):
    x, y = actual.double(), expected.double()
    norms = (x * x + y * y).sum()
    return 0.0 if norms == 0 else float(1 - 2 * (x * y).sum() / norms)


def assert_close(actual, expected, absolute, relative, most_dissimilar=1e-7):
    """FlashMLA's rule: either bound for each element, and a bound on the whole."""
    assert actual.shape == expected.shape
    finite = expected.isfinite()
    assert torch.equal(actual[~finite].double(), expected[~finite])
    error = (actual[finite] - expected[finite]).abs()
    assert ((error < absolute) | (error < relative * expected[finite].abs())).all()
    assert dissimilarity(actual[finite], expected[finite]) < most_dissimilar


def attend(q, keys, scale, sink=None):
    """One query token's heads [h, d] over keys [n, groups, d]: out, the largest score and lse."""
    heads = len(q)
    if len(keys) == 0:
        infinity = torch.full((heads,), math.inf, dtype=torch.float64)
        return torch.zeros(heads, 512, dtype=torch.float64), -infinity, infinity
    grouped = keys.double().transpose(0, 1)
    scores = scale * q.double().view(len(grouped), -1, q.shape[-1]) @ grouped.mT
    out = (scores.softmax(-1) @ grouped[..., :512]).flatten(0, 1)
    lse = scores.logsumexp(-1).flatten()
    if sink is not None:
        out = out * torch.sigmoid(lse - sink)[:, None]
    return out, scores.amax(-1).flatten(), lse


def stacked(results):
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def index_scores(q, keys, weights):
    """One query token's heads [h, d] and weights [h], for keys [n, d]."""
    return weights.double() @ (q.double() @ keys.double().T).relu()


def paged(sequences, page_size):
    """Pages in random order, with NaN in every unused slot, and their block table."""
    counts = [math.ceil(len(rows) / page_size) for rows in sequences]
    shape = (sum(counts) + 1, page_size, *sequences[0].shape[1:])
    cache = torch.full(shape, math.nan, dtype=sequences[0].dtype)
    table = torch.full((len(sequences), max(counts) + 1), NO_PAGE, dtype=torch.int32)
    for index, pages in enumerate(torch.randperm(len(cache))[1:].split(counts)):
        table[index, : len(pages)] = pages
        for page, rows in zip(pages, sequences[index].split(page_size), strict=False):
            cache[page, : len(rows)] = rows
    return cache, table


def to_fp8(values, power_of_two=False):
    """Codes, and a scale for each row of the last axis."""
    scales = values.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    return (values / scales).to(FP8), scales


def fp8_rows(records):
    """[..., 576] as DeepSeek's 656-byte rows, and the values that those hold."""
    codes, scales = to_fp8(records[..., :512].unflatten(-1, (4, 128)), power_of_two=True)
    rotary = records[..., 512:].bfloat16().contiguous()
    parts = (codes.flatten(-2), scales.flatten(-2), rotary)
    values = torch.cat([(codes.float() * scales).flatten(-2), rotary], -1)
    return torch.cat([part.view(torch.uint8) for part in parts], -1), values


def v4_pages(records):
    """[pages, size, 512] as V4's padded pages of 584 bytes a token, and the values they hold."""
    pages, size, _ = records.shape
    codes, scales = to_fp8(records[..., :448].unflatten(-1, (7, 64)), power_of_two=True)
    rotary = records[..., 448:].bfloat16().contiguous()
    memory = torch.full((pages, math.ceil(size * 584 / 576) * 576), 0xFF, dtype=torch.uint8)
    tokens = memory[:, : size * 576].unflatten(1, (size, 576))
    tokens[..., :448] = codes.flatten(-2).view(torch.uint8)
    tokens[..., 448:] = rotary.view(torch.uint8)
    exponents = memory[:, size * 576 : size * 584].unflatten(1, (size, 8))
    exponents[..., :7] = (scales[..., 0].log2() + 127).nan_to_num(0xFF).round()
    values = torch.cat([(codes.float() * scales).flatten(-2), rotary], -1)
    return memory[:, : size * 584].unflatten(1, (size, 1, 584)), values.view(-1, 1, 512)


def fused_pages(cache):
    """[pages, size, d] as DeepGEMM's pages of all codes and then all scales."""
    codes, scales = to_fp8(cache)
    parts = [part.flatten(1).view(torch.uint8) for part in (codes, scales)]
    return torch.cat(parts, 1).view(*cache.shape[:2], 1, -1)


def rounded(keys):
    codes, scales = to_fp8(keys)
    return codes.float() * scales
