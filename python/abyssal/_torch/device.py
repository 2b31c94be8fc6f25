"""From `torch:NAME` to a device that works, or to a message that says why it doesn't."""

import importlib
import os
import sys
from collections.abc import Sequence

import torch

from abyssal import _core
from abyssal._errors import Error
from abyssal._torch.ascend import Ascend
from abyssal._torch.backend import Backend

_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_PAGE_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 128, 160, 192, 256)
_PLUG_INS = {
    "hpu": ("habana_frameworks.torch.core", "Intel's Gaudi software and its PyTorch bridge"),
    "npu": ("torch_npu", "Huawei's CANN and the torch-npu that matches your PyTorch"),
}
_COMPILE_NOTHING = ("cpu", "cuda")
_TRUSTED = ("cpu",)  # The tests run on these. Others must first pass a quick self-check.


def open_device(name: str, is_one_of_several: bool) -> torch.device:
    """Ranks on one machine take its devices in turn, unless the name has a number."""
    kind = name.partition(":")[0]
    if kind in _PLUG_INS:
        module, package = _PLUG_INS[kind]
        try:
            importlib.import_module(module)
        except (ImportError, OSError, RuntimeError) as error:
            raise Error(f"torch:{kind} needs {package}: {_first_line(error)}") from None
    try:
        device = torch.device(name)
        # A Gaudi has no number: each process is given a free one.
        if is_one_of_several and device.index is None and kind not in ("cpu", "hpu"):
            device = torch.device(kind, int(os.environ.get("LOCAL_RANK", "0")))
        torch.zeros(1, device=device).cpu()
        if device.index is not None and hasattr(getattr(torch, kind, None), "set_device"):
            getattr(torch, kind).set_device(device)
    except Exception as error:  # Each plug-in has its own.
        raise Error(
            f"PyTorch can't use the device {name!r}: check the name, and that its vendor's driver "
            f"and plug-in are installed ({_first_line(error)})"
        ) from None
    _require_types(device)
    return device


def _require_types(device: torch.device) -> None:
    for dtype in (torch.bfloat16, torch.float16, torch.int8, torch.int16, torch.int64):
        try:
            torch.ones(1, device=device).to(dtype).float().cpu()
        except (RuntimeError, TypeError) as error:
            raise Error(
                f"torch:{device.type} lacks {dtype}, which abyssal needs: upgrade its plug-in, or "
                f"use device=cpu ({_first_line(error)})"
            ) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def fused_operators(device: torch.device) -> Ascend | None:
    return Ascend(sys.modules["torch_npu"], device) if device.type == "npu" else None


class _Shielded:
    """Keeps a caller's autocast and inference mode, which hold for a thread, from the back end."""

    def __init__(self, backend: Backend, kind: str) -> None:
        self._backend = backend
        self._kind = kind
        self._has_autocast = torch.amp.is_autocast_available(kind)

    def __getattr__(self, name: str) -> object:
        method = getattr(self._backend, name)
        if self._has_autocast and torch.is_autocast_enabled(self._kind):
            method = torch.autocast(self._kind, enabled=False)(method)
        return torch.inference_mode(False)(method) if torch.is_inference_mode_enabled() else method


def plug_in(
    options: _core.Options,
    device: torch.device,
    row_buckets: Sequence[int] | None,
    page_buckets: Sequence[int] | None,
    warm_up: bool | None,
) -> None:
    def make_backend(threads: int) -> _Shielded:
        if device.type == "cpu":
            torch.set_num_threads(threads)
        backend = Backend(
            device,
            row_buckets or _ROW_BUCKETS,
            page_buckets or _PAGE_BUCKETS,
            device.type not in _COMPILE_NOTHING if warm_up is None else warm_up,
            fused_operators(device),
        )
        return _Shielded(backend, device.type)

    _core.plug_in(options, make_backend, device.type in _TRUSTED)
