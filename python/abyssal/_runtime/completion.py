"""What a request gives."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Logprobs:
    """One token under the model's own distribution, before penalties and temperature."""

    token_id: int
    logprob: float
    best: list[tuple[int, float]]
    """The likeliest token ids with their log-probabilities, likeliest first."""


@dataclass
class DraftCount:
    """A draft is checked only if those before it in its step were accepted."""

    checked: int = 0
    accepted: int = 0


@dataclass
class Completion:
    prompt_token_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    """The new tokens, with the stop token if one ended them."""
    text: str = ""
    """Without the stop token and other special tokens. Empty if the model has no tokenizer."""
    finish_reason: Literal["stop", "length"] | None = None
    """None until the request has run to its end."""
    logprobs: list[Logprobs] = field(default_factory=list)
    """One for each token, if they were asked for."""
    drafts: list[DraftCount] = field(default_factory=list, compare=False)
    """For the first draft of each step, the second and so on, as far as there were any."""
    cached_tokens: int = field(default=0, compare=False)
    """How much of the prompt came from the prefix cache."""
    message: dict[str, Any] | None = field(default=None, compare=False)
    """From `chat`: the reply in OpenAI's shape, ready to be appended to the messages. Beside `role`
    and `content` it has `reasoning_content` and `tool_calls`, if there were any."""
