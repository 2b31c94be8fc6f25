"""Turns the engine's events for one request into its text, its message and its `Completion`."""

import array
import functools
import hashlib
from collections.abc import Sequence

from abyssal import _core
from abyssal._chat.prompter import Prompt, Prompter
from abyssal._chat.reply import ReplyFormat, ReplyParser, assemble
from abyssal._chat.scanner import Delta
from abyssal._completion import Completion, DraftCount, Logprobs
from abyssal._errors import Error
from abyssal._text.detokenizer import Detokenizer


class Reader:
    def __init__(self, prompter: Prompter, prompt: Prompt, stops: Sequence[str]) -> None:
        tokenizer = prompter.required_tokenizer() if stops else prompter.tokenizer
        self.completion = Completion(prompt.tokens)
        self.deltas: list[Delta] = []
        self._is_chat = prompt.format is not None
        self._markers = prompter.special_markers if tokenizer else {}
        self._detokenizer = Detokenizer(tokenizer.decode if tokenizer else lambda _: "")
        self._parser = ReplyParser(prompt.format or ReplyFormat(), stops)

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
        deltas = self._parser.push(piece + self._markers.get(token, ""), is_last)
        self.deltas += deltas
        completion.text += piece if self._is_chat else "".join(delta.text for delta in deltas)

        if self._parser.done:
            is_cut = is_last and not is_stop and self.stop_string is None
            completion.finish_reason = "length" if is_cut else "stop"
            if self._is_chat:
                completion.text = completion.text[: len(completion.text) - self._parser.surplus]
                completion.message = assemble(self.deltas, self.call_id)
        return deltas

    def _record(self, token: int, event: _core.Event) -> None:
        completion = self.completion
        if not completion.token_ids:
            completion.cached_tokens = event.cached_tokens
        completion.token_ids.append(token)
        if (logprobs := event.logprobs) is not None:
            completion.logprobs.append(to_logprobs(logprobs))
        if event.draft > len(completion.drafts):
            completion.drafts.append(DraftCount())
        if event.draft:
            completion.drafts[event.draft - 1].checked += 1
            completion.drafts[event.draft - 1].accepted += event.draft_accepted


def to_logprobs(logprobs: _core.Logprobs) -> Logprobs:
    best = [(entry.token, entry.logprob) for entry in logprobs.best]
    return Logprobs(logprobs.chosen.token, logprobs.chosen.logprob, best)
