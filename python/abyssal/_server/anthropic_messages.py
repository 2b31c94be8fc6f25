"""Anthropic's /v1/messages and its token count."""

import uuid
from typing import Any

from abyssal._chat.history import whole_arguments
from abyssal._chat.scanner import Delta
from abyssal._reader import Reader
from abyssal._server.anthropic_request import Body, ConversationBody
from abyssal._server.errors import ApiError
from abyssal._server.exchange import Plan, to_json
from abyssal._server.service import MAX_COUNTED_TOKENS, Service

# By a delta's kind: the type of its block, the type of its event, and the field that it extends.
_FORMS = {
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "content": ("text", "text_delta", "text"),
    "arguments": ("tool_use", "input_json_delta", "partial_json"),
}


def plan(service: Service, body: Body) -> Plan:
    prompt = service.prompter.prepare(body.conversation(), service.longest_prompt)
    choices = service.choices([prompt], 1, body.max_tokens, body.sampling())
    return Plan(choices, _Writer(service.name, choices[0].reader), body.stream)


def count_tokens(service: Service, body: ConversationBody) -> dict[str, int]:
    prompt = service.prompter.render(body.conversation(), MAX_COUNTED_TOKENS)
    return {"input_tokens": len(prompt.tokens)}


def _event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind} | fields)}\n\n"


class _Writer:
    keep_alive = _event("ping")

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

    def token(self, index: int, deltas: list[Delta]) -> str:
        events = []
        if len(self._reader.completion.token_ids) == 1:  # Only now are the cached tokens known.
            unknown = dict.fromkeys(("stop_reason", "stop_sequence"))
            message = self._head | unknown | {"content": [], "usage": self._usage()}
            events.append(_event("message_start", message=message))
        for delta in deltas:
            if block := self._block_started_by(delta):
                events.append(self._block_stop())
                at = len(self._blocks)
                events.append(_event("content_block_start", index=at, content_block=block))
                self._blocks.append(block)
            if delta.kind != "call":
                _, kind, field = _FORMS[delta.kind]
                change = {"type": kind, field: delta.text}
                events.append(
                    _event("content_block_delta", index=len(self._blocks) - 1, delta=change)
                )
        return "".join(events)

    def end(self) -> str:
        ending = _event("message_delta", delta=self._ending(), usage=self._usage())
        return self._block_stop() + ending + _event("message_stop")

    def failure(self, error: ApiError) -> str:
        return _event("error", error=error.for_anthropic()["error"])

    def whole(self) -> dict[str, Any]:
        pieces: list[list[str]] = []
        for delta in self._reader.deltas:
            if block := self._block_started_by(delta):
                self._blocks.append(block)
                pieces.append([])
            if delta.kind != "call":
                pieces[-1].append(delta.text)
        for block, text in zip(self._blocks, map("".join, pieces), strict=True):
            is_call = block["type"] == "tool_use"
            block |= {"input": whole_arguments(text)} if is_call else {block["type"]: text}
        return self._head | {"content": self._blocks} | self._ending() | {"usage": self._usage()}

    def _block_started_by(self, delta: Delta) -> dict[str, Any] | None:
        if delta.kind == "call":
            self._calls += 1
            call_id = f"{self._reader.call_id}{self._calls - 1}"
            return {"type": "tool_use", "id": call_id, "name": delta.text, "input": {}}
        kind = _FORMS[delta.kind][0]
        if self._blocks and self._blocks[-1]["type"] == kind:
            return None
        return {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})

    def _block_stop(self) -> str:
        return _event("content_block_stop", index=len(self._blocks) - 1) if self._blocks else ""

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
