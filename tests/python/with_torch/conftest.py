import functools
import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

from abyssal import ops
from abyssal._torch import operator_call

# "real" or "stand-in", from `make test-cuda`.
GPU = os.environ.get("ABYSSAL_TEST_GPU")
OPERATORS = (
    "flash_mla_with_kvcache",
    "flash_mla_sparse_fwd",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "lightning_indexer",
    "npu_lightning_indexer",
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def through_a_gpu(operator):
    """Runs it on a stream of its own, for tensors on the CPU."""

    @functools.wraps(operator)
    def run(*arguments, **keywords):
        with torch.cuda.stream(torch.cuda.Stream()):
            moved, named = tree_map_only(torch.Tensor, torch.Tensor.cuda, (arguments, keywords))
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, operator(*moved, **named))

    return run


if GPU:

    @pytest.fixture(params=["cuda"])
    def isa(request, monkeypatch):
        """Takes the place of the instruction sets. The stand-in's memory is the host's."""
        if GPU == "stand-in":
            monkeypatch.setattr(operator_call, "gpu_stream", lambda _: (0, 0))
        else:
            for name in OPERATORS:
                monkeypatch.setattr(ops, name, through_a_gpu(getattr(ops, name)))
        return request.param

    @pytest.fixture
    def float_isa(isa):
        return isa
