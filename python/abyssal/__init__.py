"""An inference engine for the DeepSeek family of language models."""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abyssal._errors import Error
    from abyssal._runtime.completion import Completion, DraftCount, Logprobs
    from abyssal._runtime.llm import LLM
    from abyssal._runtime.stream import Stream

    __version__: str

__all__ = ["LLM", "Completion", "DraftCount", "Error", "Logprobs", "Stream", "__version__"]

_MODULES = {"LLM": "_runtime.llm", "Error": "_errors", "Stream": "_runtime.stream"}
_MODULES |= dict.fromkeys(("Completion", "DraftCount", "Logprobs"), "_runtime.completion")


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command starts first, and only `ops` needs PyTorch."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"abyssal.{_MODULES[name]}"), name)
    if name == "__version__":
        return importlib.import_module("abyssal._core").version()
    if name != "ops":
        raise AttributeError(f"module 'abyssal' has no attribute {name!r}")
    if importlib.util.find_spec("torch") is None:
        raise AttributeError("abyssal.ops needs PyTorch, which is not installed")
    return importlib.import_module("abyssal.ops")


def __dir__() -> list[str]:
    return __all__
