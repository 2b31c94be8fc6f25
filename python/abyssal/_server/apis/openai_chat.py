"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator, Sequence
from typing import Any

from abyssal import _core
from abyssal._chat.reply import Delta, tool_call
from abyssal._server.apis.openai_common import ChoicesWriter, check_logprob_count
from abyssal._server.apis.openai_request import Body
from abyssal._server.exchange import Plan
from abyssal._server.service import Choice, Service

_CHUNK = "chat.completion.chunk"


def plan(service: Service, body: Body) -> Plan:
    prompt = service.prompter.prepare(body.conversation(), service.prompter.longest_prompt)
    max_tokens = body.max_completion_tokens or body.max_tokens or body.predicted_tokens
    choices = service.choices([prompt], body.n, max_tokens, body.sampling())
    check_logprob_count(service, choices)
    return Plan(choices, _Writer(service, body, choices), body.stream)


class _Writer(ChoicesWriter):
    def __init__(self, service: Service, body: Body, choices: Sequence[Choice]) -> None:
        super().__init__(service, body, choices, "chatcmpl")
        self._calls = [0] * len(choices)
        self._tokens_written = [0] * len(choices)

    def token(self, index: int, deltas: list[Delta]) -> Iterator[str]:
        choice, start = self._choices[index], self._tokens_written[index]
        changes = [self._change(index, delta) for delta in deltas]
        if len(self._generated(choice)) == 1:
            yield from self._change_chunk(index, {"role": "assistant", "content": ""})
        if choice.reader.finished:
            changes.append({})
        for change in changes:
            # Tokens that gave no text, such as tags, are reported with the next that does.
            extras = self._logprobs(choice, start) | self._token_ids(choice, start)
            if not change:
                extras["finish_reason"] = _finish_reason(choice)
            yield from self._change_chunk(index, change, extras)
            start = self._tokens_written[index] = len(self._generated(choice))

    def end(self) -> str:
        return self._end(_CHUNK)

    def whole(self) -> dict[str, Any]:
        choices = (
            {
                "index": index,
                "message": _with_both_names(choice.reader.completion.message or {}),
                "logprobs": None,
                "finish_reason": _finish_reason(choice),
            }
            | self._logprobs(choice, 0)
            | self._token_ids(choice, 0)
            for index, choice in enumerate(self._choices)
        )
        return self._whole("chat.completion", choices)

    def _change(self, index: int, delta: Delta) -> dict[str, Any]:
        if delta.kind == "reasoning":
            return _with_both_names({"reasoning_content": delta.text})
        if delta.kind == "content":
            return {"content": delta.text}
        call = tool_call(delta, f"{self._choices[index].reader.call_id}{self._calls[index]}")
        self._calls[index] += 1
        return {"tool_calls": [{"index": self._calls[index] - 1} | call]}

    def _change_chunk(
        self, index: int, change: dict[str, Any], extras: dict[str, Any] | None = None
    ) -> Iterator[str]:
        plain = {"index": index, "delta": change, "logprobs": None, "finish_reason": None}
        return self._chunk(_CHUNK, plain | (extras or {}))

    def _logprobs(self, choice: Choice, start: int) -> dict[str, Any]:
        steps = choice.reader.logprobs[start:]
        return {"logprobs": {"content": map(self._step, steps)}} if steps else {}

    def _step(self, step: _core.Logprobs) -> dict[str, Any]:
        return self._entry(step.chosen) | {"top_logprobs": list(map(self._entry, step.best))}

    def _entry(self, entry: _core.TokenLogprob) -> dict[str, Any]:
        spelled, logprob = self._bytes_of(entry.token), entry.logprob
        return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": [*spelled]}


def _with_both_names(message: dict[str, Any]) -> dict[str, Any]:
    """Some clients read `reasoning_content`, and others `reasoning`."""
    reasoning = message.get("reasoning_content")
    return message if reasoning is None else message | {"reasoning": reasoning}


def _finish_reason(choice: Choice) -> str | None:
    completion = choice.reader.completion
    has_calls = "tool_calls" in (completion.message or {})
    reason = completion.finish_reason
    return "tool_calls" if has_calls and reason == "stop" else reason
