"""What a compiler for static shapes would see."""

import functools
import random

import pytest
import torch
from recorder import Recorder, aten, bar_the_way_to_the_host, record_warm_up

import checkpoints
import engines
from abyssal._torch import backend, experts, weights
from variants import VARIANTS

BUCKETS = {"row_buckets": [1, 4, 16, 48], "page_buckets": [1, 2, 6], "prefill_chunk": 50}


def random_traffic(llm, seed):
    """Requests that join and leave at random, share prefixes and run out of pages."""
    draw = random.Random(seed)
    prefix = [draw.randrange(2, 90) for _ in range(140)]
    streams, replies = [], []
    for _ in range(160):
        if len(streams) < 12 and draw.random() < 0.35:
            own = [draw.randrange(2, 90) for _ in range(draw.choice([1, 5, 9, 30, 70, 200]))]
            prompt = prefix[: draw.choice([0, 0, 70, 140])] + own
            streams.append(llm.stream(prompt, draw.randint(1, 30), ignore_eos=True))
        if streams and next(stream := draw.choice(streams), None) is None:
            streams.remove(stream)
            replies.append(stream.completion)
    for stream in streams:
        stream.close()
    return replies


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("deepseek-v3", {"weights": "f32", "cache": "f32", "draft_tokens": 3}),
        ("deepseek-v3.2", {"weights": "fp8", "cache": "fp8", "draft_tokens": 2}),
        ("glm-5.2", {"weights": "f32", "cache": "f32", "draft_tokens": 0}),
        ("qwen3", {"weights": "q4", "cache": "q8"}),
    ],
)
def test_warm_up_sees_every_shape(tmp_path, monkeypatch, name, formats):
    warm_up, traffic = record_warm_up(monkeypatch), Recorder()
    options = BUCKETS | formats | {"max_context": 1024, "prefix_cache": True, "warm_up": True}
    late = {"index_topk": 48} if "index_topk" in VARIANTS[name].config else {}  # Dense at first.
    folder = checkpoints.build(name, **late).write(tmp_path)
    llm = engines.load(folder, device="torch:cpu", **options)
    bar_the_way_to_the_host(monkeypatch)
    with traffic:
        replies = random_traffic(llm, seed=1)
        llm.logits(range(90))
        llm.generate([[5] * 120], 2)  # Its first chunks have no outputs.

    assert traffic.seen - warm_up.seen == set()
    assert len(traffic.seen) > len(warm_up.seen) / 2
    assert traffic.reading_back == set()
    assert traffic.slow_on_a_card == set()
    if formats["weights"] == "f32":
        alone = engines.exact(folder)
        assert len(replies) > 5
        for reply in replies:
            [expected] = alone.generate(
                [reply.prompt_token_ids], len(reply.token_ids), ignore_eos=True
            )
            assert reply.token_ids == expected.token_ids


def test_the_recorder_notices(checkpoint):
    with Recorder() as recorder:
        int(torch.ones(3).nonzero().sum())
    assert recorder.reading_back == {aten.nonzero.default, aten._local_scalar_dense.default}
    with Recorder() as recorder:
        (torch.ones(3, dtype=torch.int16) * 2 >> 1).sort(stable=True).indices.cumsum(0)
        first = torch.zeros(1, dtype=torch.int64)
        torch.ones(3, dtype=torch.int8).index_copy_(0, first, first.char())
        torch.ones(3, dtype=torch.int64).scatter_(0, first, first)
    assert len(recorder.slow_on_a_card) == 6

    llm = engines.load(checkpoint("qwen3"), device="torch:cpu", **BUCKETS)
    shapes = []
    for length in (17, 40, 10):
        with Recorder() as recorder:
            llm.generate([range(length)], 1)
        shapes.append({each for each in recorder.seen if "mm" in str(each[0])})
    assert shapes[0] == shapes[1] != shapes[2]


def test_a_prompt_beside_a_decode_row_is_expanded(checkpoint, monkeypatch):
    llm = engines.exact(checkpoint("deepseek-v2-lite"), device="torch:cpu")
    alone = [llm.generate([prompt], 5, ignore_eos=True)[0].token_ids for prompt in ([5], range(90))]
    streams = [llm.stream([5], 5, ignore_eos=True)]
    next(streams[0])
    calls = []
    expand = backend.Backend.attend_expanded

    def counted(self, cache, segments, *rest):
        calls.append(segments)
        expand(self, cache, segments, *rest)

    monkeypatch.setattr(backend.Backend, "attend_expanded", counted)
    streams.append(llm.stream(range(90), 5, ignore_eos=True))
    for stream in streams:
        list(stream)
    assert set(calls) == {(1, 1)}
    assert [stream.completion.token_ids for stream in streams] == alone


def test_decoding_pads_to_the_total_of_pages(checkpoint):
    """Seven short sequences beside a long one cost far less than eight long ones."""
    llm = engines.load(checkpoint("deepseek-v2-lite"), device="torch:cpu", max_context=8192)

    def decode_work(lengths):
        streams = [llm.stream([5] * length, 200, ignore_eos=True) for length in lengths]
        for stream in streams:
            next(stream)
        with Recorder() as recorder:
            next(streams[-1]), next(streams[-1]), next(streams[-1])
        for stream in streams:
            stream.close()
        return recorder.multiply_adds

    short, mixed, long = map(decode_work, ([3] * 8, [3] * 7 + [900], [900] * 8))
    assert 0 < mixed - short < (long - short) / 3


@pytest.mark.parametrize(("device", "bags"), [("cpu", True), ("meta", False)])
def test_only_a_cpu_sums_an_experts_columns_in_place(device, bags):
    def matrix():
        return weights.Weights("f32", 8, torch.ones(1, 8, 8, device=device), None, torch.float32)

    stacked = experts.Experts([(matrix(), matrix(), matrix(), torch.inf) for _ in range(4)])
    x = torch.ones(1, 8, device=device)
    with Recorder() as recorder:
        stacked.run(x, x[:, :2].int(), x[:, :2])
    assert any("embedding_bag" in str(each[0]) for each in recorder.seen) == bags


@pytest.mark.parametrize("rows", [1, 7, 48, 100, 512])
def test_expert_work_stays_within_three_times_top_k(rows):
    count, top_k, width = 64, 4, 32
    scales = torch.ones(1, width, 1, 1)

    def matrix():
        codes = torch.randint(-9, 9, (1, width, 1, width), dtype=torch.int8)
        return weights.Weights("q8", width, codes, scales / 30, torch.float32)

    plain = [(matrix(), matrix(), matrix(), torch.inf) for _ in range(count)]
    x, shares = torch.randn(rows, width), torch.rand(rows, top_k)
    run = functools.partial(experts.run_mlp, x[None])
    every = torch.stack([run(mlp)[0] for mlp in plain], 1)
    stacked = experts.Experts(plain)
    spread = torch.rand(rows, count).topk(top_k).indices
    for chosen in (spread, torch.arange(top_k).expand(rows, -1)):
        with Recorder() as recorder:
            actual = stacked.run(x, chosen, shares)
        expected = (every[torch.arange(rows)[:, None], chosen] * shares[..., None]).sum(1)
        torch.testing.assert_close(actual, expected)
        assert 1 <= recorder.multiply_adds / (rows * top_k * 3 * width**2) <= 3
