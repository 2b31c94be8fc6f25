"""What a request gives: whole, or token by token."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, Self

from abyssal import _core
from abyssal._errors import Error
from abyssal._shared_engine import Job
from abyssal._text.detokenizer import Detokenizer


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
    """For the first draft of each step, the second and the third, as far as there were any."""


class Stream(Iterator[str]):
    """The text of a completion, one piece for each token, from `LLM.stream`.

    A piece is empty while a character is incomplete. Closing or dropping the stream cancels the
    request.
    """

    completion: Completion
    """All that has been read so far."""

    def __init__(self, job: Job, prompt: list[int], detokenizer: Detokenizer) -> None:
        self.completion = Completion(prompt)
        self._job = job
        self._detokenizer = detokenizer

    def __next__(self) -> str:
        if self._job.closed:
            raise StopIteration
        event = self._job.next_event()
        reason = event.finish_reason
        if reason is not _core.FinishReason.NONE:
            self.close()
        if reason is _core.FinishReason.ERROR:
            raise Error(event.error)

        piece = ""
        if event.token is not None:
            self.completion.token_ids.append(event.token)
            if reason is not _core.FinishReason.STOP:
                piece = self._detokenizer.push(event.token)
        if event.logprobs is not None:
            self.completion.logprobs.append(_to_logprobs(event.logprobs))
        if event.draft:
            _count_draft(self.completion.drafts, event)
        if reason is not _core.FinishReason.NONE:
            piece += self._detokenizer.flush()
            stopped = reason is _core.FinishReason.STOP
            self.completion.finish_reason = "stop" if stopped else "length"
        self.completion.text += piece
        return piece

    def close(self) -> None:
        self._job.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def run_to_end(stream: Stream) -> Completion:
    for _ in stream:
        pass
    return stream.completion


def _count_draft(counts: list[DraftCount], event: _core.Event) -> None:
    if event.draft > len(counts):
        counts.append(DraftCount())
    counts[event.draft - 1].checked += 1
    counts[event.draft - 1].accepted += event.draft_accepted


def _to_logprobs(logprobs: _core.Logprobs) -> Logprobs:
    best = [(entry.token, entry.logprob) for entry in logprobs.best]
    return Logprobs(logprobs.chosen.token, logprobs.chosen.logprob, best)
