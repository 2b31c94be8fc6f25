"""What is said of parts that aren't installed. These tests run without PyTorch."""

import sys

import pytest

import abyssal
import commands
import engines
from abyssal._cli import flags, info, numa
from abyssal._cli.rank_flags import RankFlags


def test_a_pytorch_device_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install torch" in engines.refusal(abyssal.LLM, device="torch:hpu")


@pytest.mark.skipif(abyssal._core.has_mpi(), reason="this build has MPI")
def test_ranks_say_what_to_install():
    assert "libopenmpi-dev" in commands.refusal_of("generate", "demo", "-p", "x", "--ranks", 2)
    assert "libopenmpi-dev" in engines.refusal(abyssal.LLM, ranks="mpi")


@pytest.mark.parametrize(
    "options",
    [
        {"ranks": 2},
        {"expert_split": "rows"},
        {"row_buckets": []},
        {"row_buckets": "1,2"},
        {"page_buckets": [0]},
        {"warm_up": "yes"},
    ],
)
def test_their_options_are_checked_anyway(options):
    assert next(iter(options)) in engines.refusal(abyssal.LLM, **options)


def test_info_plans_for_ranks():
    line = ("info", "--shape", "deepseek-v3", "--weights", "q4")
    whole = commands.json_of(*line)
    for split in ("width", "expert"):
        eighth = commands.json_of(*line, "--ranks", 8, "--expert-split", split)
        assert 1 / 8 < eighth["memory"]["weights"] / whole["memory"]["weights"] < 1 / 7.5
        assert eighth["architecture"] == whole["architecture"]


def test_numa_nodes_are_those_with_allowed_processors(tmp_path, monkeypatch, capsys):
    for path in (
        "node0/cpu0",
        "node0/cpu10",
        "node0/cpulist",
        "node1/cpu1",
        "node2/cpu2",
        "node3/x",
    ):
        (tmp_path / path).mkdir(parents=True)
    monkeypatch.setattr(numa.os, "sched_getaffinity", lambda _: {0, 1, 10})
    nodes = numa.nodes(tmp_path)
    assert nodes == [[0, 10], [1]]

    monkeypatch.setattr(numa, "nodes", lambda: nodes)
    info.info("demo", shape=flags.ShapeFlags(), engine=flags.Arguments(), spread=RankFlags())
    assert "2 NUMA nodes: use --ranks numa" in capsys.readouterr().out
