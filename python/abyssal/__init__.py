"""An inference engine for the DeepSeek family of language models."""

import importlib.util
import types

from abyssal._completion import Completion, DraftCount, Logprobs
from abyssal._core import version as _version
from abyssal._errors import Error
from abyssal._llm import LLM
from abyssal._stream import Stream

__all__ = ["LLM", "Completion", "DraftCount", "Error", "Logprobs", "Stream", "__version__"]
__version__ = _version()


def __getattr__(name: str) -> types.ModuleType:
    # Only `abyssal.ops` needs PyTorch, so it is imported when it is first used.
    if name != "ops":
        raise AttributeError(f"module 'abyssal' has no attribute {name!r}")
    if importlib.util.find_spec("torch") is None:
        raise AttributeError("abyssal.ops needs PyTorch, which is not installed")
    return importlib.import_module("abyssal.ops")
