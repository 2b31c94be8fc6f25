"""Takes torch tensors to the operators, on the CPU or a GPU, and brings the results back."""

from __future__ import annotations

import atexit
import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from abyssal import _core
from abyssal._arguments import wrong
from abyssal._errors import Error

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class _ExitGate:
    """Keeps daemon threads out of the operators once the interpreter begins to end.

    One that has let go of the GIL is killed on asking for it back, which aborts the process if
    that is in C++. Even PyTorch's getters let go of it, so the gate is around the whole call.
    """

    def __init__(self) -> None:
        self._open()
        atexit.register(self._close)
        os.register_at_fork(after_in_child=self._open)

    def __call__(self, operator: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(operator)
        def guarded(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            # One operator may call another, which must not wait at a gate that has closed since.
            if not threading.current_thread().daemon or threading.get_ident() in self._callers:
                return operator(*arguments, **keywords)
            with self._changed:
                self._changed.wait_for(lambda: self._is_open)
                self._callers.add(threading.get_ident())
            try:
                return operator(*arguments, **keywords)
            finally:
                with self._changed:
                    self._callers.remove(threading.get_ident())
                    self._changed.notify_all()

        return guarded

    def _open(self) -> None:
        self._changed = threading.Condition()
        self._is_open = True
        self._callers: set[int] = set()

    def _close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.wait_for(lambda: not self._callers)


holds_off_exit = _ExitGate()


def gpu_stream(device: torch.device) -> tuple[int, int] | None:
    """The number of the device's GPU, and the handle of the caller's current stream on it."""
    if device.type != "cuda":
        return None
    return device.index, torch.cuda.current_stream(device).cuda_stream


class Call:
    """One call of an operator, on the device of its first tensor."""

    def __init__(self, name: str, first: object) -> None:
        self._first_name = name
        self._first = _tensor(name, first)
        self._device = self._first.device
        self._stream = gpu_stream(self._device)
        self._held: dict[int, Tensor] = {}  # By address.

    @property
    def on_gpu(self) -> bool:
        return self._stream is not None

    def cache(self, name: str, given: object) -> _core.Array:
        """A view of a tensor that is too large to copy."""
        tensor = _tensor(name, given)
        if tensor.device != self._device:
            raise Error(
                f"{name} is on {tensor.device}, but {self._first_name} is on {self._device}"
            )
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in _core.DType.__members__:
            raise Error(f"{name} has dtype {dtype}, which no operator takes (integers are int32)")
        return _core.Array(tensor.data_ptr(), _core.DType[dtype], tensor.shape, tensor.stride())

    def array(self, name: str, given: object) -> _core.Array:
        """The same, but of a copy if a GPU's kernels could not read it as it lies."""
        tensor = _tensor(name, given)
        if self.on_gpu and (not tensor.is_contiguous() or tensor.data_ptr() % 4):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            self._held[tensor.data_ptr()] = tensor
        return self.cache(name, tensor)

    def run(
        self, method: Callable[..., _core.Array | list[_core.Array]], *arguments: object
    ) -> list[Tensor]:
        device = "cpu" if self._stream is None else f"cuda:{self._stream[0]}"
        with torch.cuda.device_of(self._first):
            worker = _worker(device)
            try:
                if self._stream is not None:
                    worker.operators.use(self._stream[1], _allocator(self._device, self._held))
                results = method(worker.operators, *arguments)
                return [*map(self._result, results if isinstance(results, list) else [results])]
            finally:
                self._held.clear()

    def _result(self, array: _core.Array) -> Tensor:
        if not self.on_gpu:
            return array.to_torch()
        memory = self._held[array.address].view(getattr(torch, array.dtype.name))
        return memory.as_strided(array.shape, array.strides)


def _allocator(device: torch.device, held: dict[int, Tensor]) -> Callable[[int], int]:
    """PyTorch's, which follows its streams and its graphs."""

    def allocate(size: int) -> int:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        held[memory.data_ptr()] = memory
        return int(memory.data_ptr())

    return allocate


@dataclass
class _Worker:
    setting: object
    operators: _core.Operators


_per_thread = threading.local()


def _worker(device: str) -> _Worker:
    """Each calling thread has its own, since `Operators` serve one caller at a time."""
    workers: dict[str, _Worker] = vars(_per_thread)
    setting = (torch.get_num_threads(), os.environ.get("ABYSSAL_ISA"))
    if device not in workers or workers[device].setting != setting:
        options = _core.Options()
        options.device, options.threads = device, setting[0]
        workers[device] = _Worker(setting, _core.Operators(options))
    return workers[device]


def _tensor(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise wrong(name, "a torch tensor", type(tensor))
    plain = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_neg()
    if not plain or tensor.device.type not in ("cpu", "cuda"):
        raise Error(
            f"{name} must be a plain CPU or CUDA tensor, not {tensor.layout} on {tensor.device}"
        )
    return tensor
