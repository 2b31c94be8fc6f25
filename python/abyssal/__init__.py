"""An inference engine for the DeepSeek family of language models."""

from abyssal._completion import Completion, Logprobs, Stream
from abyssal._core import version as _version
from abyssal._errors import Error
from abyssal._llm import LLM

__all__ = ["LLM", "Completion", "Error", "Logprobs", "Stream", "__version__"]
__version__ = _version()
