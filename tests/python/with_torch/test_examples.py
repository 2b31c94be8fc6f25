"""The docs' examples that need PyTorch."""

import pytest
import torch

import examples


@pytest.mark.parametrize("program", examples.programs(with_torch=True), ids=len)
def test_a_program_works(program):
    names = {}
    exec(program, names)
    assert torch.isfinite(names["out"]).all()
