"""Engram's tables and DSpark on several ranks. Their exact logits are in test_shards.py."""

import numpy as np
import pytest

import checkpoints
import golden
import jobs
from engines import convert
from jobs import EXACT, call
from rank_program import run_case

ON_DISK = {"memory": "1TiB"}  # Under any limit, the tables stay in their files.
HOT = 25.0  # So that the draw which model and drafter share makes most drafts right.


@pytest.mark.parametrize(
    ("count", "splits"), [(2, ("expert", "width", "expert")), (3, ("width", "expert"))]
)
def test_dsparks_blocks_match_their_reference(checkpoint, count, splits):
    """The last variant has too few groups of heads for three ranks."""
    cases = {
        (name, split): (
            checkpoint(name),
            EXACT | {"expert_split": split},
            [call("draft_logits", golden.load(name).tokens[:n]) for n in golden.DSPARK_LENGTHS],
        )
        for name, split in zip(golden.DSPARK_DRAFTING_VARIANTS, splits, strict=False)
    }
    for case, logits in jobs.results_of(jobs.mpirun(count), cases, ranks="mpi").items():
        errors = golden.relative_errors(np.stack(logits), golden.load_blocks(case[0])[1])
        assert errors.max() < golden.EXACT, case


def test_drafts_change_no_bit(checkpoint, tmp_path):
    """Eight sequences have more blocks than one pass takes."""
    prompts = [checkpoints.random_tokens(length, length) for length in (1, 5, 61, 125, 9, 2, 3, 4)]
    calls = [call("generate", prompts, 12, HOT, seed=1, logprobs=3, ignore_eos=True)]
    folder = convert(checkpoint("deepseek-v4.1-dspark"), tmp_path / "converted")
    cases = {drafts: (folder, {"draft_tokens": drafts}, calls) for drafts in (0, 5)}
    results = jobs.results_of(jobs.mpirun(3), cases, ranks="mpi", expert_split="expert", **ON_DISK)
    assert results[5] == results[0]
    deepest = [each.drafts[-1] for each in results[5][0] if len(each.drafts) == 5]
    assert 0 < sum(each.accepted for each in deepest) < sum(each.checked for each in deepest)


@pytest.mark.parametrize(("count", "name"), [(2, "deepseek-v4.1-fp4"), (3, "awkward-v4.1")])
def test_tables_give_the_same_bits_wherever_they_are(checkpoint, tmp_path, count, name):
    """Three ranks cut inside the rows of a table."""
    converted = convert(checkpoint(name), tmp_path / "converted")
    calls = [call("logits", golden.load(name).tokens[:70]), call("disk_tables")]
    cases = {
        (folder, bool(options)): (folder, options | {"cache": "f32"}, calls)
        for folder in (checkpoint(name), converted)
        for options in ({}, ON_DISK)
    }
    results = jobs.results_of(jobs.mpirun(count), cases, ranks="mpi")
    expected, _ = results[checkpoint(name), False]
    for (_, is_on_disk), (logits, disk_bytes) in results.items():
        assert (disk_bytes > 0) == is_on_disk
        assert np.array_equal(logits, expected)
    # By the median, since FP4 experts round their inputs, and that may choose another expert.
    alone, _ = run_case(*cases[checkpoint(name), False])
    assert np.median(golden.relative_errors(expected, alone)) < 0.05


def test_a_row_that_fails_on_another_rank_costs_only_its_step(tmp_path):
    model = checkpoints.build("deepseek-v4.1-fp4")
    model.tensors["layers.1.engram.embed.scale"].data[-20:] = 255  # NaN, in the last head's rows.
    calls = [call("logits", [token]) for token in range(20)]
    case = model.write(tmp_path), EXACT | ON_DISK, calls
    results = jobs.results_of(jobs.mpirun(2), {"": case}, ranks="mpi")[""]
    failed = [isinstance(each, str) for each in results]
    assert not all(failed[failed.index(True) :])
    for result, alone in zip(results, run_case(*case), strict=True):
        if isinstance(alone, str):
            assert result == f"rank 1: {alone}"
        else:
            assert golden.relative_errors(result, alone).max() < golden.EXACT
