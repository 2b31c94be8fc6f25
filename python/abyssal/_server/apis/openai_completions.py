"""OpenAI's /v1/completions, which continues a text as it stands."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from abyssal import _arguments, _core
from abyssal._chat.length import check_length
from abyssal._chat.prompter import Prompt
from abyssal._chat.reply import Delta
from abyssal._errors import Error
from abyssal._server.apis.openai_common import (
    ChoicesWriter,
    CompletionBody,
    TopCount,
    check_logprob_count,
)
from abyssal._server.bodies import Items, TokenIds, Unsupported
from abyssal._server.exchange import Plan
from abyssal._server.service import MAX_CHOICES, Choice, Service

_KIND = "text_completion"


class Body(CompletionBody):
    prompt: str | TokenIds | Items[str | TokenIds]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: TopCount | None = None
    suffix: str = ""
    add_special_tokens: bool = True
    unsupported: ClassVar[Unsupported] = {
        **CompletionBody.unsupported,
        **dict.fromkeys(("json_schema", "guided_json", "structured_outputs"), ()),
        "response_format": ({"type": "text"},),
    }

    def prompts(self) -> list[str | list[int]]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else list(given)


def plan(service: Service, body: Body) -> Plan:
    if body.suffix:
        raise Error("suffix is not supported: write the model's own fill-in tags into the prompt")
    given = body.prompts()
    if len(given) * body.n > MAX_CHOICES:
        raise Error(
            f"{len(given)} prompts times n are more than the limit of {MAX_CHOICES} choices"
        )
    prompts = [Prompt(_encode(service, prompt, body.add_special_tokens)) for prompt in given]
    # To score a prompt alone, one token is generated and left out.
    max_tokens = 1 if body.max_tokens == 0 else body.max_tokens or body.predicted_tokens
    sampling = body.sampling() | {"logprobs": body.logprobs}
    choices = service.choices(prompts, body.n, max_tokens, sampling)
    for choice in choices:
        choice.request.prompt_logprobs = body.logprobs if body.echo else None
    check_logprob_count(service, choices)

    echoes = [_echo(service, prompt) if body.echo else "" for prompt in given]
    return Plan(choices, _Writer(service, body, choices, echoes), body.stream)


def _encode(service: Service, prompt: str | list[int], framed: bool) -> list[int]:
    if isinstance(prompt, str):
        return service.prompter.encode(prompt, service.prompter.longest_prompt, framed)
    check_length(prompt, service.prompter.longest_prompt)
    return _arguments.token_ids("prompt", prompt)


def _echo(service: Service, prompt: str | list[int]) -> str:
    if isinstance(prompt, str):
        return prompt
    return service.prompter.decode(prompt) if service.prompter.tokenizer else ""


class _Writer(ChoicesWriter):
    def __init__(
        self, service: Service, body: Body, choices: Sequence[Choice], echoes: Sequence[str]
    ) -> None:
        super().__init__(service, body, choices, "cmpl")
        self._echoes = [echo for echo in echoes for _ in range(body.n)]
        self._offsets = [0] * len(choices)
        self._only_scores, self._is_echoing = body.max_tokens == 0, body.echo
        self._has_logprobs = body.logprobs is not None

    def token(self, index: int, deltas: list[Delta]) -> Iterator[str]:
        start = len(self._choices[index].reader.completion.token_ids) - 1
        text = "".join(delta.text for delta in deltas)
        return self._chunk(_KIND, self._choice(index, text, start))

    def end(self) -> str:
        return self._end(_KIND)

    def whole(self) -> dict[str, Any]:
        texts = (choice.reader.completion.text for choice in self._choices)
        choices = (self._choice(index, text, 0) for index, text in enumerate(texts))
        return self._whole(_KIND, choices)

    def _generated(self, choice: Choice) -> list[int]:
        return [] if self._only_scores else super()._generated(choice)

    def _choice(self, index: int, text: str, start: int) -> dict[str, Any]:
        """The choice from its token `start` on, whose text is `text`."""
        choice = self._choices[index]
        only_scores = self._only_scores
        return {
            "index": index,
            "text": (self._echoes[index] if start == 0 else "") + ("" if only_scores else text),
            "logprobs": self._logprobs(index, start) if self._has_logprobs else None,
            "finish_reason": "length" if only_scores else choice.reader.completion.finish_reason,
        } | self._token_ids(choice, start)

    def _logprobs(self, index: int, start: int) -> dict[str, Iterator[Any]]:
        choice = self._choices[index]
        completion = choice.reader.completion
        tokens = self._generated(choice)[start:]
        steps: list[_core.Logprobs | None] = [*choice.reader.logprobs[start : start + len(tokens)]]
        if start == 0 and self._is_echoing:
            tokens = completion.prompt_token_ids + tokens
            steps = [None, *choice.prompt_logprobs, *steps]  # Nothing predicts the first token.
        return {
            "tokens": map(self._name_of, tokens),
            "token_logprobs": (step and step.chosen.logprob for step in steps),
            "top_logprobs": (step and self._best(step) for step in steps),
            "text_offset": (self._advance(index, token) for token in tokens),
        }

    def _best(self, step: _core.Logprobs) -> dict[str, float]:
        """The chosen token is always among them. Of two with one name, the likelier is kept."""
        entries = reversed([*step.best, step.chosen])
        by_name = {self._name_of(entry.token): entry.logprob for entry in entries}
        return dict(sorted(by_name.items(), key=lambda pair: -pair[1]))

    def _name_of(self, token: int) -> str:
        spelled = self._bytes_of(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:  # OpenAI's form for a part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def _advance(self, index: int, token: int) -> int:
        """Where `token` starts in the choice's text, in characters."""
        offset, tokenizer = self._offsets[index], self._prompter.tokenizer
        # The text has a special token only where the echoed prompt spells it.
        is_echoed = self._echoes[index].startswith(self._name_of(token), offset)
        if tokenizer is not None and (is_echoed or tokenizer.decode([token])):
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._bytes_of(token))
        return offset
