"""Anthropic's /v1/messages and its token count."""

import itertools
import json
import uuid
from collections.abc import Iterator
from typing import Any

from abyssal._chat.reply import Delta
from abyssal._runtime.reader import Reader
from abyssal._server.apis.anthropic_request import Body, ConversationBody
from abyssal._server.encoding import named_event
from abyssal._server.errors import ApiError
from abyssal._server.exchange import Plan
from abyssal._server.service import MAX_COUNTED_TOKENS, Service

# By a delta's kind: the type of its block, the type of its event, and the field that it extends.
_FORMS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "content": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients drop a thinking block that has none. It is never checked.


def plan(service: Service, body: Body) -> Plan:
    limit = min(service.prompter.longest_prompt, body.context_management.longest_prompt())
    prompt = service.prompter.prepare(body.conversation(), limit)
    choices = service.choices([prompt], 1, body.max_tokens, body.sampling())
    return Plan(choices, _Writer(service.name, choices[0].reader), body.stream)


def count_tokens(service: Service, body: ConversationBody) -> dict[str, int]:
    prompt = service.prompter.render(body.conversation(), MAX_COUNTED_TOKENS)
    return {"input_tokens": len(prompt.tokens)}


class _Writer:
    def __init__(self, model: str, reader: Reader) -> None:
        self._reader = reader
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._blocks: list[dict[str, Any]] = []  # As each one starts.
        self._calls = 0

    def start(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return named_event("ping")

    def token(self, index: int, deltas: list[Delta]) -> Iterator[str]:
        if len(self._reader.completion.token_ids) == 1:  # Only now are the cached tokens known.
            unknown = dict.fromkeys(("stop_reason", "stop_sequence"))
            message = self._head | unknown | {"content": [], "usage": self._usage()}
            yield named_event("message_start", message=message)
        for delta in deltas:
            kind, change, field = _FORMS[delta.kind]
            if kind == "tool_use" or not self._blocks or self._blocks[-1]["type"] != kind:
                yield self._block_stop()
                self._blocks.append(block := self._empty_block(delta))
                yield named_event(
                    "content_block_start", index=len(self._blocks) - 1, content_block=block
                )
            yield self._block_delta({"type": change, field: delta.text})

    def end(self) -> str:
        ending = named_event("message_delta", delta=self._ending(), usage=self._usage())
        return self._block_stop() + ending + named_event("message_stop")

    def failure(self, error: ApiError) -> str:
        return named_event("error", error=error.for_anthropic()["error"])

    def whole(self) -> dict[str, Any]:
        blocks = []
        for kind, run in itertools.groupby(self._reader.deltas, lambda delta: delta.kind):
            if kind == "call":
                blocks += [
                    self._empty_block(each) | {"input": json.loads(each.text)} for each in run
                ]
                continue
            name, _, field = _FORMS[kind]
            signed = {"signature": _SIGNATURE} if kind == "reasoning" else {}
            blocks.append({"type": name, field: "".join(delta.text for delta in run)} | signed)
        return self._head | {"content": blocks} | self._ending() | {"usage": self._usage()}

    def _empty_block(self, delta: Delta) -> dict[str, Any]:
        if delta.kind == "call":
            self._calls += 1
            call_id = f"{self._reader.call_id}{self._calls - 1}"
            return {"type": "tool_use", "id": call_id, "name": delta.name, "input": {}}
        kind = _FORMS[delta.kind][0]
        return {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})

    def _block_delta(self, change: dict[str, str]) -> str:
        return named_event("content_block_delta", index=len(self._blocks) - 1, delta=change)

    def _block_stop(self) -> str:
        if not self._blocks:
            return ""
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        last = self._block_delta(signature) if self._blocks[-1]["type"] == "thinking" else ""
        return last + named_event("content_block_stop", index=len(self._blocks) - 1)

    def _ending(self) -> dict[str, str | None]:
        reason = "end_turn"
        if self._reader.completion.finish_reason == "length":
            reason = "max_tokens"
        elif self._calls:
            reason = "tool_use"
        elif self._reader.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._reader.stop_string}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        completion = self._reader.completion
        return {
            "input_tokens": len(completion.prompt_token_ids) - completion.cached_tokens,
            "cache_read_input_tokens": completion.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(completion.token_ids),
        }
