"""What only DeepSeek V4 and V4.1 ask of a PyTorch device. Other tests are in test_device.py."""

import numpy as np
import pytest
import torch
from ascend_stand_in import StandIn
from recorder import Recorder, bar_the_way_to_the_host, record_warm_up

import checkpoints
import engines
import golden
from abyssal._torch import backend, device, weights
from abyssal._torch.ascend import Ascend
from abyssal._torch.cache import Record

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"prefill_chunk": 512},  # It goes round the compressors' rings, and on into another page.
        {"prefill_chunk": 7},  # As decode rows.
        {"prefill_chunk": 131, "row_buckets": [11, 70], "page_buckets": [3], "warm_up": True},
    ],
    ids=["whole", "sevens", "static"],
)
def test_any_chunks_match_transformers(checkpoint, options):
    llm = engines.exact(checkpoint("awkward-v4"), device="torch:cpu", **options)
    assert golden.load("awkward-v4").errors(llm).max() < golden.EXACT


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("deepseek-v4-dspark", {}),
        ("deepseek-v4.1-fp4", {}),
        # A block of five rows is padded to more than the output head takes.
        ("deepseek-v4.1-dspark", {"row_buckets": [2, 70], "page_buckets": [3], "warm_up": True}),
    ],
)
def test_dsparks_blocks_match_their_reference(checkpoint, name, options):
    llm = engines.exact(checkpoint(name), device="torch:cpu", prefill_chunk=290, **options)
    tokens = golden.load(name).tokens
    logits = np.array([llm.draft_logits(tokens[:length]) for length in golden.DSPARK_LENGTHS])
    assert golden.relative_errors(logits, golden.load_blocks(name)[1]).max() < golden.EXACT


@pytest.mark.parametrize("cache", ["fp8", "q8"])
def test_an_8_bit_cache_rounds_as_the_cpus_does(checkpoint, cache):
    """By the median, since a rounding that goes the other way may choose another expert."""
    folder, tokens = checkpoint("deepseek-v4"), golden.load("deepseek-v4").tokens
    exact = engines.exact(folder).logits(tokens)
    own, cpus = (
        engines.load(folder, weights="f32", cache=cache, device=name).logits(tokens)
        for name in ("torch:cpu", "cpu")
    )
    apart, rounding = (np.median(golden.relative_errors(each, cpus)) for each in (own, exact))
    assert apart < rounding / 4


FEW_LAYERS = {
    "deepseek-v4": {"num_hidden_layers": 2, "compress_ratios": [128, 4, 0], "num_hash_layers": 1},
    # Its candidates hold more keys than any rehearsal has, in blocks that lie across tiles.
    "deepseek-v4.1-dspark": {
        "num_hidden_layers": 3,
        "compress_ratios": [2, 1, 1, 0],
        "kv_source_layer_ids": [0, 1],
        "index_source_layer_ids": [0, 1, 2],
        "candidate_source_layer_id": 1,
        "candidate_topk_blocks": 52,
        "candidate_block_size": 5,
        "num_nextn_predict_layers": 1,
        "dspark_target_layer_ids": [1, 2],
    },
}


@pytest.mark.parametrize("name", FEW_LAYERS)
def test_traffic_stays_exact_within_the_shapes_of_warm_up(tmp_path, monkeypatch, name):
    model = checkpoints.build(name, hc_sinkhorn_iters=2, **FEW_LAYERS[name])
    folder, tokens = model.write(tmp_path), golden.load("deepseek-v4").tokens
    # Drafts are rejected across 128 and 256. The last prompt goes on from the prefix cache.
    rounds = [[tokens], [tokens[1:253], tokens[5:129], [7], tokens[:260] + [3] * 9]]
    vendor = StandIn()
    monkeypatch.setattr(device, "fused_operators", lambda opened: Ascend(vendor, opened))
    warm_up = record_warm_up(monkeypatch)
    buckets = {"row_buckets": [4, 16], "page_buckets": [1, 4], "prefill_chunk": 100}
    llm = engines.exact(
        folder, device="torch:cpu", draft_tokens=2, prefix_cache=True, warm_up=True, **buckets
    )
    alone = engines.exact(folder, draft_tokens=0)
    bar_the_way_to_the_host(monkeypatch)

    def replies_of(engine):
        options = {"ignore_eos": True, "logprobs": model.config["vocab_size"]}
        return [reply for each in rounds for reply in engine.generate(each, 8, **options)]

    with Recorder() as traffic:
        replies = replies_of(llm)
    assert traffic.seen - warm_up.seen == set()
    assert traffic.reading_back == set()
    assert traffic.slow_on_a_card == set()
    assert not vendor.calls  # Ascend's operators are for V3.2's records.
    assert any(reply.cached_tokens == 256 for reply in replies)
    for reply, expected in zip(replies, replies_of(alone), strict=True):
        tables = engines.logprob_table(reply), engines.logprob_table(expected)
        assert golden.relative_errors(*tables).max() < golden.EXACT


class Layer:
    """One layer's caches, full of random records, under a back end with no model."""

    HEADS, WIDTH, WINDOW, PAGES, ROWS = 2, 16, 128, 320, 192

    def __init__(self, ratio):
        self.ratio = ratio
        self.backend = backend.Backend(CPU, [1], [1, 2, 4, 8, 16], True, None)
        self.backend.reserve(self.ROWS, 256 * self.PAGES)
        self.window, self.entries = self._cache(1, self.WINDOW), self._cache(ratio, 0)
        self.sinks = torch.randn(1, 1, self.HEADS)

    def attend(self, cached, queries, selection):
        pages = np.arange(self.PAGES, dtype=np.int32).tobytes()
        self.backend.prepare([(0, len(queries), cached, pages, pages)])
        out = torch.empty_like(queries)
        with Recorder() as recorder:
            self.backend.attend_windowed(
                self.window, self.entries, (0, 1), queries, None, 1.0, selection, self.sinks, out
            )
        return out, recorder

    def expected(self, position, query, selected):
        window = self.window.main.codes[256:, 0][position + 1 - self.WINDOW : position + 1]
        entries = self.entries.main.codes[256 // self.ratio :, 0][: (position + 1) // self.ratio]
        records = torch.cat((window, entries if selected is None else entries[selected]))
        return torch.cat((query @ records.T, self.sinks[0].T), 1).softmax(1)[:, :-1] @ records

    def _cache(self, ratio, window):
        spec = (Record.SHARED, "f32", 1, self.WIDTH - 4, 4, ratio, window, 256, 256 // ratio)
        cache = self.backend.make_cache(spec, self.PAGES)
        cache.main.codes.normal_()
        return cache


@pytest.mark.parametrize(("ratio", "top_k"), [(4, 32), (128, None)])
@pytest.mark.parametrize("rows", [1, Layer.ROWS])
def test_a_deep_row_costs_its_window_and_its_entries(ratio, top_k, rows):
    layer, queries = Layer(ratio), torch.randn(rows, Layer.HEADS, Layer.WIDTH)
    layer.backend.set_warming(True)
    _, warm_up = layer.attend(0, queries, top_k and torch.zeros(rows, 1, top_k, dtype=torch.int32))
    layer.backend.set_warming(False)
    for cached in (3000, 80_000):
        selection = top_k and torch.randint(cached // ratio, (rows, 1, top_k), dtype=torch.int32)
        out, recorder = layer.attend(cached, queries, selection)
        for row in {0, rows - 1}:
            expected = layer.expected(cached + row, queries[row], top_k and selection[row, 0])
            torch.testing.assert_close(out[row], expected)
        keys = Layer.WINDOW + (top_k or cached // ratio)
        assert 1 <= recorder.multiply_adds / (2 * queries.numel() * keys) < 2.2
        assert recorder.largest <= max(rows * Layer.HEADS * 512, 1024 * Layer.WIDTH)
        assert recorder.seen - warm_up.seen == set()


def test_mxfp4_keeps_every_value_in_17_bytes_a_block():
    powers = 2.0 ** torch.arange(-127, 126, dtype=torch.float64)
    nibbles = torch.arange(16, dtype=torch.uint8)
    pairs = (nibbles | nibbles.flip(0) << 4).repeat(len(powers))
    layout = weights.Layout("mxfp4", 1, len(powers), 32)
    held = weights.load(pairs.numpy().data, powers.float().numpy().data, layout, False, CPU)
    assert held.codes.nbytes + held.scales.nbytes == 17 * len(powers)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    expected = powers[:, None] * torch.cat((levels, levels.flip(0)))
    assert torch.equal(held.values(held.dtype)[0].double(), expected)


@pytest.mark.parametrize(
    ("name", "cache"), [("deepseek-v4-fp4", "fp8"), ("deepseek-v4.1-fp4", "q8")]
)
def test_narrow_weights_and_caches_take_no_slow_path_of_a_card(checkpoint, name, cache):
    llm = engines.load(checkpoint(name), device="torch:cpu", cache=cache)
    with Recorder() as recorder:
        llm.generate([golden.load(name).tokens[:140]], 3, ignore_eos=True)
    assert recorder.slow_on_a_card == set()


def test_published_experts_run_as_they_are(checkpoint, monkeypatch):
    formats = set()
    list_experts = backend.Backend.list_experts

    def noted(self, routed):
        formats.update(matrix.format for mlp in routed for matrix in mlp[:3])
        return list_experts(self, routed)

    monkeypatch.setattr(backend.Backend, "list_experts", noted)
    folder, tokens = checkpoint("deepseek-v4-fp4"), golden.load("deepseek-v4-fp4").tokens[:40]
    llm = engines.load(folder, device="torch:cpu")
    assert formats == {"mxfp4"}
    errors = golden.relative_errors(llm.logits(tokens), engines.exact(folder).logits(tokens))
    assert np.median(errors) < 0.05
