"""The options of a PyTorch device, which are checked without importing PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from abyssal import _arguments
from abyssal._errors import Error

if TYPE_CHECKING:
    import torch

PREFIX = "torch:"
_MAX_BUCKETS = 64
_MAX_PAGES = 1024  # Their records are expanded at once.


def buckets(name: str, value: object) -> list[int] | None:
    if value is None:
        return None
    most = _MAX_PAGES if name == "page_buckets" else _arguments.INT32_MAX
    expected = f"a list of up to {_MAX_BUCKETS} sizes, each from 1 to {most}"
    sizes = [
        _arguments.integer(f"each of {name}", x) for x in _arguments.items(name, value, expected)
    ]
    if not 1 <= len(sizes) <= _MAX_BUCKETS or not all(1 <= size <= most for size in sizes):
        raise _arguments.wrong(name, expected, value)
    return sorted(set(sizes))


def open_device(name: str, is_one_of_several: bool = False) -> torch.device:
    try:
        from abyssal._torch import device
    except (ImportError, OSError) as error:
        raise Error(
            f"{name!r} needs PyTorch: install the build that your device's vendor names, or "
            f"`pip install torch` ({error})"
        ) from None
    return device.open_device(name.removeprefix(PREFIX), is_one_of_several)
