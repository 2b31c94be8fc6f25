import itertools
import math

import pytest
import torch
from oracles import FP8, dissimilarity, fused_pages, index_scores, ints, paged, rounded, to_fp8

import engines
from abyssal import ops


def assert_scores(actual, q, keys, weights):
    """DeepGEMM's two bounds, for rows of scores and the keys that each should have seen."""

    def expected(q, keys):
        return torch.cat([index_scores(*row) for row in zip(q, keys, weights, strict=True)])

    scores = torch.cat(actual)
    exact = expected(q.to(FP8), [rounded(each) for each in keys])
    assert dissimilarity(scores, exact) < 5e-6
    assert (scores - exact).abs().max() < 1e-5 * exact.abs().max()
    assert dissimilarity(scores, expected(q, keys)) < 1e-3


def ragged_arguments(q, keys, starts, ends):
    codes, scales = to_fp8(keys)
    return {
        "q": q.to(FP8),
        "kv": (codes, scales[:, 0]),
        "weights": torch.randn(q.shape[:2]),
        "cu_seq_len_k_start": ints(starts),
        "cu_seq_len_k_end": ints(ends),
    }


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("heads", "width"), [(64, 128), (32, 64), (7, 32), (150, 128)])
def test_ragged_logits(heads, width):
    ranges = [(0, 561 + i) for i in range(40)] + [(70, 70), (650, 701), (3, 4), (90, 20), (65, 300)]
    q, keys = torch.randn(len(ranges), heads, width), torch.randn(701, width)
    keys[601:650] = math.nan
    arguments = ragged_arguments(q, keys, *zip(*ranges, strict=True))
    logits = ops.fp8_mqa_logits(**arguments)
    packed = ops.fp8_mqa_logits(**arguments, clean_logits=False, max_seqlen_k=600)

    assert (logits.shape, logits.stride(), packed.shape) == ((45, 701), (768, 1), (45, 600))
    inside = [row[start:end] for row, (start, end) in zip(logits, ranges, strict=True)]
    assert_scores(inside, q, [keys[start:end] for start, end in ranges], arguments["weights"])
    assert (logits != -math.inf).sum() == sum(map(len, inside))
    assert all(torch.equal(row[: len(own)], own) for row, own in zip(packed, inside, strict=True))


def paged_arguments(q, sequences, context_lens, page_size=64):
    cache, table = paged(sequences, page_size)
    return {
        "q": q.to(FP8),
        "kv_cache": fused_pages(cache),
        "weights": torch.randn(q.shape[:3]).flatten(0, 1),
        "context_lens": context_lens,
        "block_table": table,
        "schedule_meta": ops.get_paged_mqa_logits_metadata(context_lens, page_size, 132),
        "max_context_len": 1000,
    }


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(
    ("next_n", "heads", "page_size"),
    [(1, 64, 64), (2, 32, 64), (3, 64, 32), (4, 64, 64), (5, 3, 32), (8, 50, 64)],
)
def test_paged_logits_under_both_length_conventions(next_n, heads, page_size):
    lengths = [700, 0, 2, 64, 129]
    sequences = [torch.randn(length, 128) for length in lengths]
    q = torch.randn(len(lengths), next_n, heads, 128)
    arguments = paged_arguments(q, sequences, ints(lengths), page_size)

    def check(logits, limits):
        assert logits.shape == (len(lengths) * next_n, 1000)
        rows = list(enumerate(limits.flatten()))
        keys = [sequences[row // next_n][:limit] for row, limit in rows]
        scores = [logits[row, :limit] for row, limit in rows]
        assert_scores(scores, q.flatten(0, 1), keys, arguments["weights"])

    causal = (ints(lengths)[:, None] - next_n + 1 + torch.arange(next_n)).clamp(min=0)
    logits = ops.fp8_paged_mqa_logits(**arguments, clean_logits=True)
    check(logits, causal)
    assert (logits != -math.inf).sum() == causal.sum()
    assert torch.equal(logits, ops.fp8_paged_mqa_logits(**arguments, clean_logits=True))

    free = (torch.rand(len(lengths), next_n) * ints(lengths)[:, None]).int()
    check(ops.fp8_paged_mqa_logits(**arguments | {"context_lens": free}), free)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("code", [0x7F, 0xFF])
@pytest.mark.parametrize(("heads", "width"), [(64, 128), (3, 32), (70, 64)])
def test_an_fp8_nan_spoils_the_scores_of_its_key_or_query_and_no_other(heads, width, code):
    q, keys = torch.randn(2, heads, width), torch.randn(100, width)
    ragged = ragged_arguments(q, keys, [0, 0], [100, 100])
    in_pages = paged_arguments(q[None], [keys], ints([[100, 100]]))
    pages = in_pages["kv_cache"].flatten(1)
    expected = torch.zeros(2, 100, dtype=torch.bool)
    for key, column in ((0, 0), (83, width - 1)):
        ragged["kv"][0].view(torch.uint8)[key, column] = code
        pages[in_pages["block_table"][0, key // 64], key % 64 * width + column] = code
        expected[:, key] = True
    for arguments in (ragged, in_pages):
        arguments["q"].view(torch.uint8)[..., 1, heads - 1, 5] = code
    expected[1] = True
    assert torch.equal(ops.fp8_mqa_logits(**ragged).isnan(), expected)
    assert torch.equal(ops.fp8_paged_mqa_logits(**in_pages)[:, :100].isnan(), expected)


def test_deepgemms_newer_names_take_fp8_queries_as_vllm_passes_them():
    keys = torch.randn(90, 128)
    ragged = ragged_arguments(torch.randn(2, 32, 128), keys, [0, 5], [70, 90])
    by_pages = paged_arguments(torch.randn(1, 2, 32, 128), [keys], ints([[89, 90]]))
    for newer, older, arguments, clean in (
        (ops.fp8_fp4_mqa_logits, ops.fp8_mqa_logits, ragged, True),
        (ops.fp8_fp4_paged_mqa_logits, ops.fp8_paged_mqa_logits, by_pages, False),
    ):
        q, *rest = arguments.values()
        expected = older(q, *rest, clean_logits=clean)[:, :89]
        assert torch.equal(newer((q, None), *rest, clean_logits=clean)[:, :89], expected)
        narrow = newer((q, None), *rest, clean_logits=clean, logits_dtype=torch.bfloat16)
        assert torch.equal(narrow[:, :89], expected.bfloat16())
        assert "FP4" in engines.refusal(newer, (q, q), *rest)
        assert "pair" in engines.refusal(newer, q, *rest)
        assert "logits_dtype" in engines.refusal(newer, (q, None), *rest, logits_dtype=torch.half)


def test_the_schedule_shares_units_of_256_keys_evenly():
    schedule = ops.get_paged_mqa_logits_metadata(ints([600, 0, 256, 700]), 64, 3)
    assert schedule.dtype == torch.int32
    assert schedule.tolist() == [[0, 0], [2, 0], [3, 1], [4, 0]]


def key_arguments(layout, sequences):
    lengths = [len(keys) for keys in sequences]
    if layout == "TND":
        totals = list(itertools.accumulate(lengths))
        return {"key": torch.cat(sequences), "actual_seq_lengths_key": ints(totals)}
    if layout == "BSND":
        key = torch.nn.utils.rnn.pad_sequence(sequences, True, math.nan)
        return {"key": key, "actual_seq_lengths_key": ints(lengths)}
    key, table = paged(sequences, 48)
    return {"key": key, "actual_seq_lengths_key": ints(lengths), "block_table": table}


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(
    ("layout_query", "layout_key", "dtype", "heads", "mode"),
    [
        ("TND", "PA_BSND", torch.bfloat16, 64, 3),
        ("TND", "TND", torch.float16, 5, 3),
        ("BSND", "PA_BSND", torch.float16, 2, 0),
        ("BSND", "BSND", torch.bfloat16, 32, 3),
    ],
)
def test_lightning_indexer(layout_query, layout_key, dtype, heads, mode):
    """Whole numbers make every score exact, and many of them equal."""
    counts, lengths, wanted = [3, 1, 0, 8, 40], [500, 0, 9, 5, 130], 100
    sequences = [torch.randint(-2, 3, (length, 1, 128)).to(dtype) for length in lengths]
    query = torch.randint(-2, 3, (5, 40, heads, 128)).to(dtype)
    weights = torch.randint(-2, 3, (5, 40, heads)).to(dtype)
    indices = torch.full((5, 40, 1, wanted), -1, dtype=torch.int32)
    values = torch.full(indices.shape, -math.inf, dtype=dtype)
    for b, count in enumerate(counts):
        for i in range(count):
            visible = max(lengths[b] - count + i + 1, 0) if mode == 3 else lengths[b]
            scores = index_scores(query[b, i], sequences[b][:visible, 0], weights[b, i])
            best = scores.argsort(descending=True, stable=True)[:wanted]
            indices[b, i, 0, : len(best)], values[b, i, 0, : len(best)] = best, scores[best]
    if layout_query == "TND":
        real = torch.arange(40) < ints(counts)[:, None]
        query, weights, indices, values = (x[real] for x in (query, weights, indices, values))
        counts = list(itertools.accumulate(counts))

    actual = ops.lightning_indexer(
        query,
        weights=weights,
        actual_seq_lengths_query=ints(counts),
        layout_query=layout_query,
        layout_key=layout_key,
        sparse_count=wanted,
        sparse_mode=mode,
        return_value=True,
        **key_arguments(layout_key, sequences),
    )
    assert torch.equal(actual[0], indices)
    assert torch.equal(actual[1], values)


@pytest.mark.usefixtures("isa")
def test_the_top_k_is_exact_on_32768_nearly_equal_scores():
    """They are 1 plus up to 4095 units in the last place, and each comes about eight times."""
    steps = torch.randint(4096, (32768,))
    key = torch.zeros(1, 32768, 1, 128, dtype=torch.bfloat16)
    key[0, :, 0, :3] = torch.stack(
        [torch.ones(32768), steps // 64 * 2.0**-17, steps % 64 * 2.0**-23], 1
    )
    query, weights = torch.ones(1, 1, 1, 128).bfloat16(), torch.ones(1, 1, 1).bfloat16()
    indices, values = ops.npu_lightning_indexer(query, key, weights)
    assert indices.flatten().tolist() == steps.argsort(descending=True, stable=True)[:2048].tolist()
    assert values.shape == (0,)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("q", lambda q: q.bfloat16()),
        ("q", lambda q: q[..., :40]),
        ("kv", lambda kv: kv[0]),
        ("kv", lambda kv: (kv[0], kv[1][1:])),
        ("weights", lambda weights: weights.T),
        ("cu_seq_len_k_start", lambda starts: starts - 1),
        ("cu_seq_len_k_end", lambda ends: ends + 1),
        ("max_seqlen_k", lambda _: 8),
        ("max_seqlen_k", lambda _: -1),
    ],
)
def test_a_wrong_ragged_argument_is_named(name, spoil):
    arguments = ragged_arguments(torch.randn(2, 4, 64), torch.randn(9, 64), [0, 0], [8, 9])
    arguments[name] = spoil(arguments.get(name))
    assert name in engines.refusal(ops.fp8_mqa_logits, **arguments, clean_logits=False)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("kv_cache", lambda cache: cache[..., :128]),
        ("kv_cache", lambda cache: cache[:, ::2]),
        ("weights", lambda weights: weights[1:]),
        ("context_lens", lambda lengths: lengths[:, :1]),
        ("context_lens", lambda lengths: lengths + 200),
        ("context_lens", lambda lengths: -lengths),
        ("block_table", lambda table: table + 3),
        ("schedule_meta", lambda schedule: schedule.float()),
        ("max_context_len", lambda _: 69),
        ("clean_logits", lambda _: True),
    ],
)
def test_a_wrong_paged_argument_is_named(name, spoil):
    arguments = paged_arguments(torch.randn(1, 2, 4, 128), [torch.randn(70, 128)], ints([[69, 70]]))
    arguments[name] = spoil(arguments.get(name))
    assert name in engines.refusal(ops.fp8_paged_mqa_logits, **arguments)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("query", lambda query: query[None]),
        ("key", lambda key: key.half()),
        ("weights", lambda weights: weights[:, 1:]),
        ("actual_seq_lengths_query", lambda _: ints([3, 2])),
        ("actual_seq_lengths_query", lambda _: ints([3, 6])),
        ("actual_seq_lengths_query", lambda _: ints([2, 3])),
        ("actual_seq_lengths_query", lambda _: None),
        ("actual_seq_lengths_key", lambda _: ints([0, 50, 59])),
        ("actual_seq_lengths_key", lambda _: ints([50, 200])),
        ("block_table", lambda table: table + 4),
        ("block_table", lambda _: None),
        ("layout_query", lambda _: "BNSD"),
        ("layout_key", lambda _: "BSND"),
        ("sparse_count", lambda _: 0),
        ("sparse_mode", lambda _: 1),
        ("pre_tokens", lambda _: 128),
    ],
)
def test_a_wrong_lightning_argument_is_named(name, spoil):
    arguments = {
        "query": torch.ones(5, 4, 128).bfloat16(),
        "weights": torch.ones(5, 4).bfloat16(),
        "actual_seq_lengths_query": ints([3, 5]),
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        **key_arguments("PA_BSND", [torch.ones(n, 1, 128).bfloat16() for n in (50, 9)]),
    }
    assert ops.lightning_indexer(**arguments)[0].shape == (5, 1, 2048)
    arguments[name] = spoil(arguments.get(name))
    assert name in engines.refusal(ops.lightning_indexer, **arguments)
