"""The calls of `torch_npu`, against a stand-in."""

import json
import types

import pytest
import torch
from ascend_stand_in import StandIn

import engines
from abyssal import _core
from abyssal._cli.check import check
from abyssal._torch import device, sight
from abyssal._torch.ascend import Ascend

SUM = [{"role": "user", "content": "What is 418 + 267?"}]
OTHER = [{"role": "user", "content": "What is 100 + 23?"}]
FEW_SHAPES = {"row_buckets": [4, 16], "page_buckets": [2], "prefill_chunk": 12, "max_sequences": 2}


@pytest.fixture
def on_ascend(monkeypatch):
    def load(vendor, **options):
        monkeypatch.setattr(device, "fused_operators", lambda opened: Ascend(vendor, opened))
        options = FEW_SHAPES | {"warm_up": True, "draft_tokens": 2} | options
        llm = engines.load("demo", device="torch:cpu", **options)
        vendor.calls.clear()
        return llm

    return load


def answers(llm):
    replies = llm.generate([llm.apply_chat_template(each) for each in (SUM, OTHER)], 200)
    return [reply.text.rpartition("</think>")[2] for reply in replies]


RIGHT = ["The sum is 685.", "The sum is 123."]


def test_the_fused_operators_answer(on_ascend, capsys):
    vendor = StandIn()
    assert answers(on_ascend(vendor)) == RIGHT
    assert vendor.calls["indexer"] == vendor.calls["attention"] > 20
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("options", [{"cache": "q8"}, {"warm_up": False}])
def test_they_are_left_alone_where_they_dont_fit_or_are_unchecked(on_ascend, options):
    vendor = StandIn()
    assert answers(on_ascend(vendor, **options)) == RIGHT
    assert not vendor.calls


def test_an_older_release_may_lack_them(on_ascend):
    assert answers(on_ascend(types.SimpleNamespace(calls={}))) == RIGHT


@pytest.mark.parametrize(
    ("convention", "rule"),
    [
        (lambda totals: torch.cat((totals[:1] * 0, totals)), "B entries"),  # Offsets, as on GPUs.
        (lambda totals: totals.diff(prepend=totals[:1] * 0), "running totals"),  # Plain lengths.
    ],
)
def test_the_stand_in_rejects_other_conventions(on_ascend, monkeypatch, capsys, convention, rule):
    right = sight.Sight.totals_and_lengths.func

    def wrong(self):
        totals, *rest = right(self)
        return convention(totals), *rest

    monkeypatch.setattr(sight.Sight, "totals_and_lengths", property(wrong))
    on_ascend(StandIn())
    assert capsys.readouterr().err.count(rule) == 2


class ReadsSlots(StandIn):
    def look_up(self, pages, table, positions):
        return pages.flatten(0, 1)[positions, 0].float()


class SeesTheFuture(StandIn):
    def rows(self, *arguments):
        return super().rows(*arguments[:-1], 0)


class SumsKeyLengths(StandIn):
    def rows(self, query, key, totals, lengths, *rest):
        return super().rows(query, key, totals, lengths.diff(prepend=lengths[:1] * 0), *rest)


class DropsRope(StandIn):
    def npu_sparse_flash_attention(self, *arguments, key_rope, **keywords):
        return super().npu_sparse_flash_attention(*arguments, key_rope=key_rope * 0, **keywords)


class RepeatsAnIndex(StandIn):
    def npu_lightning_indexer(self, *arguments, **keywords):
        indices, values = super().npu_lightning_indexer(*arguments, **keywords)
        indices[..., -1] = indices[..., -2]
        return indices, values


@pytest.mark.parametrize(
    ("kind", "trusted"),
    [
        (ReadsSlots, set()),
        (SumsKeyLengths, set()),
        (SeesTheFuture, {"attention"}),  # Which is given only visible positions.
        (DropsRope, {"indexer"}),
        (RepeatsAnIndex, {"attention"}),
    ],
)
def test_a_wrong_operator_is_caught_at_start_up(on_ascend, capsys, kind, trusted):
    vendor = kind()
    llm = on_ascend(vendor)
    assert capsys.readouterr().err.count("failed its check") == 2 - len(trusted)
    assert answers(llm) == RIGHT
    assert set(vendor.calls) == trusted


def test_the_check_command_lists_them(monkeypatch, capsys):
    monkeypatch.setattr(device, "fused_operators", lambda opened: Ascend(StandIn(), opened))
    monkeypatch.setattr(_core, "check_device", lambda *_: [])  # test_device.py runs that suite.
    check("torch:cpu", 1, json=True)
    results = [
        each for each in json.loads(capsys.readouterr().out) if each["kernels"] == "torch_npu"
    ]
    assert [each["passed"] for each in results] == [True, True]
