"""What joining other ranks does to a GPU's plan."""

import os

import pytest

import jobs
from abyssal import _core


@pytest.mark.skipif(not _core.has_mpi(), reason="this build has no MPI")
def test_the_plan_leaves_out_the_memory_that_nccl_takes(checkpoint):
    if os.environ["ABYSSAL_TEST_GPU"] == "real":
        pytest.skip("a card's free memory changes with whatever else uses it")
    cases = {"plan": (checkpoint("qwen2"), {"device": "cuda"}, [jobs.call("available")])}
    [alone] = jobs.results_of([], cases)["plan"]
    [joined] = jobs.results_of(jobs.mpirun(2), cases, ranks="mpi")["plan"]
    assert alone - joined > 1 << 19  # The stand-in's NCCL takes 1 MiB.
