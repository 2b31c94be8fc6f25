"""The ranks that torchrun started."""

import atexit
import datetime
import importlib
import itertools
import os

import torch
from torch import distributed
from torch.nn import functional

from abyssal import _core
from abyssal._errors import Error

_LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "hpu": "hccl", "npu": "hccl", "xpu": "xccl"}
_IDLE = datetime.timedelta(days=3650)  # A server may wait for ever for its next request.
_HEAD_BYTES = 1024  # A message's length travels with its start, so most need one collective.


def join(device: torch.device, timeout: float) -> _core.Ranks:
    if "RANK" not in os.environ:
        raise Error('ranks="torch" needs a job that torchrun has started')
    if device.type == "hpu":
        importlib.import_module("habana_frameworks.torch.distributed.hccl")
    try:
        library = _LIBRARIES.get(device.type)  # For others, PyTorch picks.
        distributed.init_process_group(library, timeout=datetime.timedelta(seconds=timeout))
        messenger = _Messenger(distributed.new_group(backend="gloo", timeout=_IDLE))
    except (RuntimeError, ValueError) as error:
        raise Error(f"torch.distributed could not start: {str(error).splitlines()[0]}") from None
    atexit.register(_stop_gloo, messenger, os.getpid())
    return _core.join_through(messenger, distributed.get_rank())


class _Messenger:
    """Small messages between the hosts, on which a rank waits without taking a core."""

    def __init__(self, group: object) -> None:
        self._group = group

    def close(self) -> None:
        distributed.destroy_process_group(self._group)
        del self._group

    def broadcast(self, message: bytes, source: int = 0) -> bytes:
        data = bytearray((len(message).to_bytes(8) + message).ljust(_HEAD_BYTES))
        self._fill(memoryview(data)[:_HEAD_BYTES], source)
        end = 8 + int.from_bytes(data[:8])
        if end > _HEAD_BYTES:
            data = data[:end].ljust(end)
            self._fill(memoryview(data)[_HEAD_BYTES:], source)
        return bytes(data[8:end])

    def exchange(self, text: bytes) -> list[bytes]:
        return [self.broadcast(text, rank) for rank in range(distributed.get_world_size())]

    def _fill(self, memory: memoryview, source: int) -> None:
        distributed.broadcast(torch.frombuffer(memory, dtype=torch.uint8), source, self._group)


def _stop_gloo(messenger: _Messenger, process: int) -> None:
    """Its threads take the GIL to free tensors, which aborts a process that has begun to end."""
    if os.getpid() != process or not distributed.is_initialized():
        return
    messenger.close()
    if distributed.get_backend() == "gloo":
        distributed.destroy_process_group()


def all_reduce(x: torch.Tensor) -> None:
    distributed.all_reduce(x)


def gather(x: torch.Tensor, cuts: list[int]) -> None:
    """Every rank gets all the columns, since not every vendor's library has a plain gather."""
    widths = [end - start for start, end in itertools.pairwise(cuts)]
    parts = x.split(widths, -1)
    own = parts[distributed.get_rank()]
    own = functional.pad(own, (0, max(widths) - own.shape[-1])).contiguous()
    gathered = [torch.empty_like(own) for _ in parts]
    distributed.all_gather(gathered, own)
    for part, padded in zip(parts, gathered, strict=True):
        part.copy_(padded[..., : part.shape[-1]])
