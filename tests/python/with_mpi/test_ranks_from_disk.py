"""Ranks whose experts stay on disk."""

import shutil

import numpy as np
import pytest

import commands
import disk_models
import jobs
from disk_models import OPTIONS, TOKENS
from jobs import call


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def with_a_third(path, **options):
    return OPTIONS | options | {"room": disk_models.room_for_a_third(path, ranks=2, **options)}


def test_each_rank_streams_its_shard_with_the_same_bits(scratch):
    source = disk_models.write_v32_gguf(scratch, 320)
    commands.output_of("convert", source, scratch / "converted")
    calls = [call("logits", TOKENS), call("generate", [TOKENS[:9]], 6), call("misses")]
    cases = {}
    for split in ("width", "expert"):
        cases[split, "resident"] = (source, OPTIONS | {"expert_split": split}, calls)
        for path in (source, scratch / "converted"):
            cases[split, path.name] = (path, with_a_third(path, expert_split=split), calls)
    results = jobs.results_of(jobs.mpirun(2), cases, ranks="mpi", threads=1)
    for (split, kind), (logits, [completion], misses) in results.items():
        expected, [its_completion], _ = results[split, "resident"]
        np.testing.assert_array_equal(logits, expected)
        assert completion.token_ids == its_completion.token_ids
        assert (misses > 0) == (kind != "resident")


def test_a_read_that_fails_on_another_rank_costs_only_its_request(scratch):
    folder = disk_models.write_spoiled(scratch, 384)
    calls = [call("generate", [prompt], 1) for prompt in ([4, 6], [4, 5, 6], [4, 6])]
    cases = {"spoiled": (folder, with_a_third(folder, expert_split="expert"), calls)}
    [before], message, [after] = jobs.results_of(jobs.mpirun(2), cases, ranks="mpi")["spoiled"]
    assert "rank 1: tensor 'layers.0.ffn.experts.383.w1.scale'" in message
    assert after.token_ids == before.token_ids
