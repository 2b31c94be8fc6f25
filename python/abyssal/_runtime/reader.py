"""Turns the engine's events for one request into its text, its message and its `Completion`."""

import array
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Literal

from abyssal import _core
from abyssal._chat.prompter import Prompt, Prompter
from abyssal._chat.reply import Delta, ReplyFormat, ReplyParser, assemble
from abyssal._errors import Error
from abyssal._runtime.completion import Completion, DraftCount, Logprobs
from abyssal._text.detokenizer import Detokenizer


class Reader:
    def __init__(
        self, prompter: Prompter, prompt: Prompt, stops: Sequence[str], markers: Mapping[int, str]
    ) -> None:
        """`markers` are those of `Prompter.markers` for these `stops`."""
        tokenizer = prompter.required_tokenizer() if stops else prompter.tokenizer
        self.completion = Completion(prompt.tokens)
        self.logprobs: list[_core.Logprobs] = []
        """As the engine gave them, which takes a tenth of the memory of Python's own objects."""
        self.guide = prompt.guide
        self._is_chat = prompt.format is not None
        self._stop_ids = prompter.stop_ids
        self._markers = markers
        self._hidden: list[tuple[int, int]] = []  # Where each marker would be, and its length.
        self._detokenizer = Detokenizer(tokenizer)
        self._parser = ReplyParser(prompt.format or ReplyFormat(), stops)

    @property
    def deltas(self) -> list[Delta]:
        return self._parser.deltas

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_pushes

    @property
    def finished(self) -> bool:
        """After a stop string the engine's request runs on, until the caller cancels it."""
        return self.completion.finish_reason is not None

    @property
    def stop_string(self) -> str | None:
        return self._parser.stop_string

    @functools.cached_property
    def call_id(self) -> str:
        """What the ids of the reply's calls start with. Each turn has its own prompt."""
        prompt = array.array("i", self.completion.prompt_token_ids)
        return f"call_{hashlib.blake2b(prompt, digest_size=10).hexdigest()}_"

    def read(self, event: _core.Event) -> list[Delta]:
        token, reason, completion = event.token, event.finish_reason, self.completion
        if token is None:
            raise Error(event.error)
        self._record(token, event)

        is_last = reason is not _core.FinishReason.NONE
        is_stop = reason is _core.FinishReason.STOP
        piece = "" if is_stop else self._detokenizer.push(token)
        if is_last:
            piece += self._detokenizer.flush()
        marker = "" if is_stop else self._markers.get(token, "")
        if marker:
            self._hidden.append((len(completion.text) + len(piece), len(marker)))
        ending: Literal["finished", "cut"] = "finished" if token in self._stop_ids else "cut"
        deltas = self._parser.push(piece + marker, ending if is_last else None)
        completion.text += piece if self._is_chat else "".join(delta.text for delta in deltas)

        if self._parser.done:
            is_cut = is_last and not is_stop and self.stop_string is None
            completion.finish_reason = "length" if is_cut else "stop"
            if self._is_chat:
                completion.text = self._without_end(self._parser.surplus)
                completion.message = assemble(self.deltas, self.call_id)
        return deltas

    def check(self, seconds: float = 0) -> None:
        """Raises if the finished reply breaks a schema. It waits for another process."""
        if self.guide is not None:
            self.guide.check(self.deltas, self.completion.finish_reason == "stop", seconds)

    def _without_end(self, count: int) -> str:
        """The text, less the last `count` characters that the parser saw. It saw markers too."""
        end = len(self.completion.text) - count
        for start, length in reversed(self._hidden):
            if start <= end:
                break
            end = min(end + length, start)
        return self.completion.text[:end]

    def _record(self, token: int, event: _core.Event) -> None:
        completion = self.completion
        if not completion.token_ids:
            completion.cached_tokens = event.cached_tokens
        completion.token_ids.append(token)
        if (logprobs := event.logprobs) is not None:
            self.logprobs.append(logprobs)
        if event.draft > len(completion.drafts):
            completion.drafts.append(DraftCount())
        if event.draft:
            completion.drafts[event.draft - 1].checked += 1
            completion.drafts[event.draft - 1].accepted += event.draft_accepted


def to_logprobs(logprobs: _core.Logprobs) -> Logprobs:
    best = [(entry.token, entry.logprob) for entry in logprobs.best]
    return Logprobs(logprobs.chosen.token, logprobs.chosen.logprob, best)
