import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from oracles import assert_close, attend, fp8_rows, ints, paged, stacked, v4_pages

import engines
from abyssal import _core, ops

# The published inputs make the softmax almost flat. With the larger ones, a few keys dominate.
SIZES = pytest.mark.parametrize("size", [0.1, 2.0], ids=["flat", "peaked"])
LSE_BOUNDS = (1e-6, 8.01 / 65536)


def random(size, *shape, dtype=torch.bfloat16):
    return (size * torch.randn(shape)).to(dtype)


def absolute_bound(published, size, isa):
    """Like FlashMLA, a GPU rounds the softmax's weights, so its errors grow with the values."""
    return published * size / 0.1 if isa == "cuda" else published


def decode(q, k_cache, block_table=None, cache_seqlens=None, head_dim_v=512, **keywords):
    schedule, splits = ops.get_mla_metadata(cache_seqlens, q.shape[1], 1)
    return ops.flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, schedule, splits, **keywords
    )


def assert_decoded(actual, q, keys_of, scale, absolute, sink=None):
    batch, s_q = q.shape[:2]
    rows = (attend(q[b, i], keys_of(b, i), scale, sink) for b in range(batch) for i in range(s_q))
    out, _, lse = (part.unflatten(0, (batch, s_q)) for part in stacked(rows))
    assert (actual[0].dtype, actual[1].dtype) == (q.dtype, torch.float32)
    assert_close(actual[0], out, absolute, 2.01 / 128, 5e-6)
    assert_close(actual[1], lse.transpose(1, 2), *LSE_BOUNDS)


@SIZES
@pytest.mark.parametrize(
    ("h_q", "h_kv", "s_q", "causal", "dtype", "width"),
    [
        (1, 1, 1, False, torch.bfloat16, 576),
        (3, 3, 2, True, torch.float16, 576),
        (9, 3, 4, False, torch.bfloat16, 512),
        (63, 1, 3, True, torch.bfloat16, 576),
        (126, 2, 1, True, torch.float16, 576),
        (128, 8, 2, True, torch.bfloat16, 576),
        (16, 1, 8, True, torch.bfloat16, 576),
        (2, 1, 70, True, torch.bfloat16, 576),
    ],
)
def test_dense_decode(isa, size, h_q, h_kv, s_q, causal, dtype, width):
    lengths = [20, 0, 140, 1, 64, 4096 if h_q * s_q < 40 else 333]
    sequences = [random(size, length, h_kv, width, dtype=dtype) for length in lengths]
    q = random(size, len(lengths), s_q, h_q, width, dtype=dtype)
    actual = decode(q, *paged(sequences, 64), ints(lengths), causal=causal)

    def keys_of(b, i):
        return sequences[b][: max(lengths[b] - s_q + i + 1, 0)] if causal else sequences[b]

    assert_decoded(actual, q, keys_of, width**-0.5, absolute_bound(8e-4, size, isa))


def test_dense_decode_over_fp8_rows(isa):
    sequences = [random(1, length, 1, 576) for length in (70, 5)]
    cache, table = paged(sequences, 16)
    q = random(1, 2, 2, 5, 576)
    actual = decode(q, fp8_rows(cache)[0], table, ints([70, 5]), is_fp8_kvcache=True)
    assert_decoded(
        actual, q, lambda b, _: fp8_rows(sequences[b])[1], 576**-0.5, absolute_bound(8e-4, 1, isa)
    )


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("code", "column"), [(0x7F, 0), (0xFF, 511), (0x7F, 301)])
@pytest.mark.parametrize("sparse", [False, True])
def test_an_fp8_nan_spoils_the_queries_that_see_it_and_no_other(sparse, code, column):
    cache, q = fp8_rows(random(1, 2, 64, 1, 576))[0], random(1, 2, 1, 5, 576)
    cache[..., 7], cache[..., 8] = 0x7E, 0xFE  # The largest that are numbers.
    keys = (
        {"indices": torch.arange(128, dtype=torch.int32).view(2, 1, 64)}
        if sparse
        else {"block_table": ints([[0], [1]]), "cache_seqlens": ints([64, 64])}
    )
    before = decode(q, cache, is_fp8_kvcache=True, **keys)
    cache[0, 41, 0, column] = code
    for clean, spoilt in zip(before, decode(q, cache, is_fp8_kvcache=True, **keys), strict=True):
        assert clean.isfinite().all()
        assert spoilt[0].isnan().all()
        assert torch.equal(spoilt[1], clean[1])


@SIZES
@pytest.mark.parametrize(
    ("h_q", "s_q", "page_size", "topk", "extras"),
    [
        (128, 2, 64, 256, False),
        (64, 1, 2, 64, True),
        (5, 8, 61, 77, True),
        (20, 3, 69, 2048, False),
    ],
)
def test_sparse_decode(isa, size, h_q, s_q, page_size, topk, extras):
    batch, pages = 3, math.ceil(3000 / page_size)
    indices = torch.randint(pages * page_size, (batch, s_q, topk), dtype=torch.int32)
    indices[torch.rand(indices.shape) < 0.3] = -1
    indices[1, 0] = -1
    lengths = ints([topk, 9, 0]) if extras else None
    sink = torch.randn(h_q).index_put((ints([0, 1]),), torch.tensor([math.inf, -math.inf]))
    records = torch.full((pages * page_size, 1, 576), math.nan)
    used = indices[indices >= 0].unique()
    records[used] = random(size, len(used), 1, 576).float()
    rows, values = fp8_rows(records)
    padded = torch.full((pages, page_size + 1, 1, 656), 0xFF, dtype=torch.uint8)
    cache = padded[:, :page_size].copy_(rows.view(pages, page_size, 1, 656))
    q = random(size, batch, s_q, h_q, 576)
    keywords = {"attn_sink": sink, "topk_length": lengths} if extras else {}
    actual = decode(q, cache, softmax_scale=0.05, is_fp8_kvcache=True, indices=indices, **keywords)

    def keys_of(b, i):
        listed = indices[b, i, : lengths[b] if extras else topk]
        return values[listed[listed >= 0]]

    assert_decoded(
        actual, q, keys_of, 0.05, absolute_bound(1e-3, size, isa), sink if extras else None
    )


def test_fp16_queries_read_an_fp8_cache(isa):
    rows, values = fp8_rows(random(1, 64, 1, 576).float())
    q, indices = random(1, 1, 1, 4, 576, dtype=torch.float16), ints([[[3, 60, 17]]])
    actual = decode(q, rows.view(1, 64, 1, 656), is_fp8_kvcache=True, indices=indices)
    keys = values[indices.flatten()]
    assert_decoded(actual, q, lambda *_: keys, 576**-0.5, absolute_bound(1e-3, 1, isa))


def v4_selection(size, s_q, page_size, topk, lengths):
    """A cache with NaN in each unused slot, indices, lengths, and the keys of a query.

    Of four sequences, the second's first query lists no slot.
    """
    pages = math.ceil(700 / page_size)
    indices = torch.randint(pages * page_size, (4, s_q, topk), dtype=torch.int32)
    indices[torch.rand(indices.shape) < 0.3] = -1
    indices[1, 0] = -1
    counted = torch.arange(topk) < ints(lengths or [topk] * 4).view(4, 1, 1)
    valid = counted & (indices >= 0)
    used = indices[valid].unique()
    records = torch.full((pages * page_size, 512), math.nan)
    # Each 64 columns have a size of their own, so that a scale from the wrong place shows.
    gains = torch.randint(-3, 1, (len(used), 8)).exp2().repeat_interleave(64, 1)
    records[used] = random(size, len(used), 512) * gains
    cache, values = v4_pages(records.view(pages, page_size, 512))
    indices[..., ::2].masked_fill_(~counted[..., ::2], 2**31 - 1)
    return (
        cache,
        indices,
        lengths and ints(lengths),
        lambda b, i: values[indices[b, i, valid[b, i]]],
    )


@SIZES
@pytest.mark.parametrize(
    ("h_q", "s_q", "dtype", "with_sink", "first", "second"),  # (page size, topk, lengths)
    [
        (64, 1, torch.bfloat16, True, (256, 128, [128, 5, 0, 77]), None),
        (64, 2, torch.bfloat16, True, (256, 128, None), (64, 512, None)),
        (128, 1, torch.bfloat16, True, (64, 128, [128, 9, 0, 1]), (2, 1024, [1024, 3, 70, 0])),
        (5, 3, torch.float16, False, (61, 77, [0, 77, 30, 2]), (69, 50, None)),
        (3, 20, torch.bfloat16, True, (1, 7, None), (53, 9, [9, 0, 4, 1])),
    ],
)
def test_v4_sparse_decode(float_isa, size, h_q, s_q, dtype, with_sink, first, second):
    q = random(size, 4, s_q, h_q, 512, dtype=dtype)
    sink = torch.cat([torch.tensor([math.inf, -math.inf]), 4 * torch.randn(h_q - 2)])
    keywords = {"is_fp8_kvcache": True, "attn_sink": sink if with_sink else None}
    cache, indices, lengths, keys_of = v4_selection(size, s_q, *first)
    sources = [keys_of]
    if second:
        extra_cache, extra_indices, extra_lengths, extra_keys_of = v4_selection(size, s_q, *second)
        sources.append(extra_keys_of)
        keywords |= {
            "extra_k_cache": extra_cache.view(torch.float8_e4m3fn),
            "extra_indices_in_kvcache": extra_indices,
            "extra_topk_length": extra_lengths,
        }
    actual = decode(q, cache, indices=indices, topk_length=lengths, **keywords)

    def all_keys_of(b, i):
        return torch.cat([source(b, i) for source in sources])

    bound = absolute_bound(1e-3, size, float_isa)
    assert_decoded(actual, q, all_keys_of, 512**-0.5, bound, keywords["attn_sink"])


@pytest.mark.usefixtures("float_isa")
def test_v4_codes_and_scales_are_read_exactly():
    """A query with one key returns it. Token s has every code that is a number, under scale s."""
    scales = torch.arange(10, 247)
    codes = (torch.arange(448) % 256).to(torch.uint8)
    codes[(codes & 0x7F) == 0x7F] = 0
    cache = torch.zeros(len(scales), 1, 1, 592, dtype=torch.uint8)[..., :584]  # Aligned for a GPU.
    cache[..., :448], cache[..., 576:583] = codes, scales.view(-1, 1, 1, 1)
    q = torch.zeros(len(scales), 1, 1, 512, dtype=torch.bfloat16)
    indices = torch.arange(len(scales), dtype=torch.int32).view(-1, 1, 1)
    out, _ = decode(q, cache, is_fp8_kvcache=True, indices=indices)
    expected = codes.view(torch.float8_e4m3fn).double() * (scales[:, None] - 127).double().exp2()
    assert torch.equal(out[:, 0, 0, :448].double(), expected)


def v4_arguments():
    """Two sequences. Each has a page of either cache."""
    return {
        "q": random(1, 2, 1, 4, 512),
        "k_cache": v4_pages(random(1, 2, 64, 512))[0],
        "is_fp8_kvcache": True,
        "indices": torch.arange(128, dtype=torch.int32).view(2, 1, 64),
        "extra_k_cache": v4_pages(random(1, 2, 2, 512))[0],
        "extra_indices_in_kvcache": ints([[[0, 1]], [[2, 3]]]),
    }


@pytest.mark.usefixtures("float_isa")
@pytest.mark.parametrize(("byte", "value"), [(0, 0x7F), (576 + 447, 0xFF), (2 * 576 + 14, 0xFF)])
def test_a_v4_nan_code_or_scale_spoils_the_queries_that_see_it_and_no_other(byte, value):
    arguments = v4_arguments()
    before = decode(**arguments)
    arguments["extra_k_cache"][0].view(-1)[byte] = value
    for clean, spoilt in zip(before, decode(**arguments), strict=True):
        assert clean.isfinite().all()
        assert spoilt[0].isnan().all()
        assert torch.equal(spoilt[1], clean[1])


def test_v4_threads_and_batch_mates_change_no_bit():
    cache, indices, _, _ = v4_selection(1, 2, 64, 600, None)
    q, before = random(1, 4, 2, 40, 512), torch.get_num_threads()

    def last_sequence(threads, first):
        torch.set_num_threads(threads)
        results = decode(q[first:], cache, is_fp8_kvcache=True, indices=indices[first:])
        return torch.cat([part[-1].flatten() for part in results])

    alone, *others = last_sequence(1, 3), last_sequence(1, 0), last_sequence(3, 0)
    torch.set_num_threads(before)
    assert all(torch.equal(alone, other) for other in others)


@pytest.mark.usefixtures("isa")
def test_v4_takes_an_empty_second_cache():
    both = v4_arguments()
    first = {name: value for name, value in both.items() if not name.startswith("extra")}
    both["extra_k_cache"] = both["extra_k_cache"][:0]
    both["extra_indices_in_kvcache"] = both["extra_indices_in_kvcache"][..., :0]
    assert torch.equal(decode(**both)[0], decode(**first)[0])


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("k_cache", lambda _: torch.zeros(2, 64, 1, 656, dtype=torch.uint8)),
        ("k_cache", lambda _: torch.zeros(2, 64, 1, 592, dtype=torch.uint8)[..., :584]),
        ("is_fp8_kvcache", lambda _: False),
        ("indices", lambda _: None),
        ("indices", lambda indices: indices + 1),
        ("extra_k_cache", lambda _: None),
        ("extra_k_cache", lambda cache: cache.bfloat16()),
        ("extra_k_cache", lambda cache: cache[..., :576]),
        ("extra_k_cache", lambda cache: cache[:, :1].expand_as(cache)),
        ("extra_k_cache", lambda cache: cache[..., :1].expand_as(cache)),
        ("extra_k_cache", lambda cache: cache[:1].expand(2**30, -1, -1, -1)),
        ("extra_indices_in_kvcache", lambda _: None),
        ("extra_indices_in_kvcache", lambda indices: indices[:1]),
        ("extra_indices_in_kvcache", lambda indices: indices + 1),
        ("extra_indices_in_kvcache", lambda indices: indices - 2),
        ("extra_indices_in_kvcache", lambda indices: indices[..., :1].expand(-1, -1, 2**30)),
        ("extra_topk_length", lambda _: ints([2])),
        ("extra_topk_length", lambda _: ints([2, 3])),
        ("extra_topk_length", lambda _: ints([-1, 2])),
    ],
)
def test_a_wrong_v4_argument_is_named(name, spoil):
    arguments = v4_arguments()
    arguments[name] = spoil(arguments.get(name))
    assert re.search(rf"\b{name}\b", engines.refusal(decode, **arguments))


@SIZES
@pytest.mark.parametrize(
    ("s_q", "h_q", "s_kv", "topk", "width", "extras"),
    [(35, 128, 600, 128, 576, False), (70, 3, 50, 99, 512, True), (2, 64, 8192, 2048, 576, False)],
)
def test_sparse_prefill(isa, size, s_q, h_q, s_kv, topk, width, extras):
    q, kv = random(size, s_q, h_q, width), random(size, s_kv, 1, width)
    indices = torch.randint(-20, s_kv + 20, (s_q, 1, topk), dtype=torch.int32)
    indices[1] = 2147483647
    kv[~torch.isin(torch.arange(s_kv), indices)] = math.nan
    sink = torch.randn(h_q) if extras else None
    lengths = torch.randint(topk + 1, (s_q,), dtype=torch.int32) if extras else None
    out, max_logits, lse = ops.flash_mla_sparse_fwd(q, kv, indices, 0.04, 512, sink, lengths)

    def keys_of(i):
        listed = indices[i, 0, : lengths[i] if extras else topk]
        return kv[listed[(listed >= 0) & (listed < s_kv)]]

    expected = stacked(attend(q[i], keys_of(i), 0.04, sink) for i in range(s_q))
    assert_close(out, expected[0], absolute_bound(8e-4, size, isa), 3.01 / 128, 7e-6)
    assert_close(max_logits, expected[1], 1e-6, 2.01 / 65536)
    assert_close(lse, expected[2], 1e-6, 2.01 / 65536)


def dense_arguments():
    cache, table = paged([random(1, 100, 1, 576), random(1, 3, 1, 576)], 64)
    q = random(1, 2, 2, 4, 576)
    return {"q": q, "k_cache": cache, "block_table": table, "cache_seqlens": ints([100, 3])}


def test_results_go_to_the_slices_that_vllm_passes_as_out():
    arguments = v4_arguments()
    whole = torch.full((3, 4, 512), math.nan, dtype=torch.bfloat16)
    out, _ = decode(**arguments, out=whole[:2].unsqueeze(1))
    assert out.data_ptr() == whole.data_ptr()
    assert torch.equal(whole[:2], decode(**arguments)[0][:, 0])

    prefill = random(1, 1, 4, 512), random(1, 9, 1, 512), ints([[[0, 7, -1]]]), 0.04
    ops.flash_mla_sparse_fwd(*prefill, out=whole[2:])
    assert torch.equal(whole[2:], ops.flash_mla_sparse_fwd(*prefill)[0])
    for wrong in (whole, whole[:2, None].float(), []):
        assert engines.refusal(decode, **arguments, out=wrong).startswith("out must")


def test_the_schedule_fits_the_buffers_that_sglang_keeps_for_its_graphs():
    arguments = dense_arguments()
    kept, kept_splits = torch.ones(132, 8, dtype=torch.int32), torch.ones(9, dtype=torch.int32)
    schedule, splits = ops.get_mla_metadata(arguments["cache_seqlens"], 8, 1, is_fp8_kvcache=False)
    assert (schedule.dtype, splits.dtype, splits.shape) == (torch.int32, torch.int32, (3,))
    views = kept[: schedule.shape[0]].copy_(schedule), kept_splits[:3].copy_(splits)
    expected, _ = ops.flash_mla_with_kvcache(*arguments.values(), 512, *ops.get_mla_metadata())
    assert torch.equal(ops.flash_mla_with_kvcache(*arguments.values(), 512, *views)[0], expected)


def test_a_cache_is_read_where_it_lies():
    arguments = dense_arguments()
    page = arguments["k_cache"][arguments["block_table"][0, 0]]
    terabytes = page.expand(2**25, -1, -1, -1)
    table = ints([[2**25 - 1], [0]])
    actual = decode(arguments["q"], terabytes, table, ints([64, 3]))
    assert_decoded(actual, arguments["q"], lambda b, _: page[: (64, 3)[b]], 576**-0.5, 8e-4)


@pytest.mark.usefixtures("isa")
def test_strides_and_threads_change_no_bit():
    arguments = dense_arguments()
    expected, _ = decode(**arguments)
    arguments["q"] = arguments["q"].permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    arguments["cache_seqlens"] = ints([100, -1, 3])[::2]

    def on_threads(count):
        torch.set_num_threads(count)
        return decode(**arguments)[0]

    before = torch.get_num_threads()
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(out, expected) for out in pool.map(on_threads, [1, 2, 3] * 4))
    torch.set_num_threads(before)


DAEMON = """
import threading, torch
from abyssal import ops
q, started = torch.zeros(8, 64, 576).bfloat16(), threading.Event()
arguments = (q, q.view(-1, 1, 576), torch.zeros(8, 1, 512, dtype=torch.int32), 1.0)
results = []  # Kept, since PyTorch frees a tensor without the GIL, which is its own risk at exit.
def attend():
    while True:
        results.append(ops.flash_mla_sparse_fwd(*arguments))
        started.set()
threading.Thread(target=attend, daemon=True).start()
started.wait()
"""


# The thread is held, without the GIL, among the first of PyTorch's getters that a call uses.
DAEMON_AMONG_GETTERS = """
import atexit, threading, time, torch
from abyssal import ops
started, exiting = threading.Event(), threading.Event()
atexit.register(exiting.set)
class Slow(torch.Tensor):
    def is_neg(self):
        started.set()
        exiting.wait()
        time.sleep(0.1)
        print("came back", flush=True)
        return False
q = torch.zeros(1, 1, 576).bfloat16()
arguments = (q.as_subclass(Slow), q, torch.zeros(1, 1, 1, dtype=torch.int32), 1.0)
results = []
def attend():
    results.append(ops.flash_mla_sparse_fwd(*arguments))
threading.Thread(target=attend, daemon=True).start()
started.wait()
"""


def output_of(script):
    find_abyssal = f"import site; site.addsitedir({str(Path(_core.__file__).parents[1])!r})"
    command = [sys.executable, "-c", find_abyssal + script]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_a_process_can_end_while_a_daemon_thread_attends():
    assert output_of(DAEMON) == ""


def test_the_exit_waits_for_a_call_that_is_still_checking_its_arguments():
    assert "came back" in output_of(DAEMON_AMONG_GETTERS)


@pytest.mark.usefixtures("isa")
def test_an_empty_batch_gives_empty_results():
    arguments = dense_arguments()
    empty = {name: value if name == "k_cache" else value[:0] for name, value in arguments.items()}
    assert [part.shape for part in decode(**empty)] == [(0, 2, 4, 512), (0, 4, 2)]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("q", lambda q: q[0]),
        ("q", lambda q: q.float()),
        ("q", lambda q: q[..., :500]),
        ("q", lambda q: q[:, :, :0]),
        ("q", lambda q: q.to("meta")),
        ("k_cache", lambda cache: cache.half()),
        ("k_cache", lambda cache: cache.expand(-1, -1, 3, -1)),
        ("k_cache", lambda cache: cache[..., :1].expand_as(cache)),
        ("k_cache", lambda cache: fp8_rows(cache)[0]),
        ("k_cache", lambda cache: cache.tolist()),
        ("block_table", lambda _: None),
        ("block_table", lambda table: table.long()),
        ("block_table", lambda table: table[:1]),
        ("block_table", lambda table: table + 4),
        ("block_table", lambda table: -table - 1),
        ("cache_seqlens", lambda _: ints([100])),
        ("cache_seqlens", lambda _: ints([100, -1])),
        ("cache_seqlens", lambda _: ints([193, 3])),
        ("head_dim_v", lambda _: 576),
        ("softmax_scale", lambda _: math.nan),
        ("attn_sink", lambda _: torch.zeros(4)),
        ("indices", lambda _: ints([[[0]] * 2] * 2)),
        ("extra_k_cache", lambda _: torch.zeros(1)),
    ],
)
def test_a_wrong_dense_argument_is_named(name, spoil):
    arguments = dense_arguments()
    arguments[name] = spoil(arguments.get(name))
    assert name in engines.refusal(decode, **arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("indices", ints([[[0, 128]]])),
        ("indices", ints([[[-2, 0]]])),
        ("indices", ints([[0, 1]])),
        ("k_cache", torch.zeros(2, 64, 1, 584, dtype=torch.uint8)),
        ("topk_length", ints([3])),
        ("attn_sink", torch.zeros(5)),
        ("causal", True),
        ("extra_k_cache", torch.zeros(2, 64, 1, 656, dtype=torch.uint8)),
        ("extra_indices_in_kvcache", ints([[[0]]])),
        ("extra_topk_length", ints([1])),
    ],
)
def test_a_wrong_sparse_argument_is_named(name, value):
    arguments = {
        "q": random(1, 1, 1, 4, 576),
        "k_cache": torch.zeros(2, 64, 1, 656, dtype=torch.uint8),
        "indices": ints([[[0, 127]]]),
        "is_fp8_kvcache": True,
    }
    assert not decode(**arguments)[0].any()
    assert name in engines.refusal(decode, **arguments | {name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv", torch.zeros(9, 2, 576, dtype=torch.bfloat16)),
        ("indices", ints([[[0]]])),
        ("d_v", 128),
        ("topk_length", ints([1, -1])),
    ],
)
def test_a_wrong_prefill_argument_is_named(name, value):
    arguments = {
        "q": random(1, 2, 4, 576),
        "kv": random(1, 9, 1, 576),
        "indices": ints([[[0]]] * 2),
    }
    assert name in engines.refusal(
        ops.flash_mla_sparse_fwd, sm_scale=1, **arguments | {name: value}
    )
