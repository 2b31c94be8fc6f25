"""Writes a reply as a response of the Responses API, or as its events."""

import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

from abyssal._chat.reply import Delta
from abyssal._runtime.reader import Reader
from abyssal._server.apis.responses_tools import INPUT, SEARCH, Callee
from abyssal._server.encoding import COMMENT, named_event
from abyssal._server.errors import ApiError

# Codex gives up on a stream of mere comments. The event repeats all tools, so most are comments.
SILENCES_FOR_AN_EVENT = 10

# By an item's type: the name of its text's events, and the field that holds that text at the end.
_TEXT_EVENTS = {
    "reasoning": ("response.reasoning_text", "text"),
    "message": ("response.output_text", "text"),
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}

_Json = dict[str, Any]


class Writer:
    def __init__(
        self,
        settings: _Json,
        reader: Reader,
        callees: Mapping[str, Callee],
        on_end: Callable[[_Json], None],
    ) -> None:
        """`on_end` gets the response, unless it fails, before the client does."""
        self._name = uuid.uuid4().hex
        head = {"id": f"resp_{self._name}", "object": "response", "created_at": int(time.time())}
        self._head = head | settings
        self._reader = reader
        self._callees = callees
        self._on_end = on_end
        self._done: list[_Json] = []
        self._open: list[Delta] = []  # Of the text that is being written.
        self._event_numbers, self._call_numbers = itertools.count(), itertools.count()
        self._silences = 0

    def start(self) -> str:
        return self._progress("created") + self._progress("in_progress")

    def keep_alive(self) -> str:
        self._silences += 1
        return COMMENT if self._silences % SILENCES_FOR_AN_EVENT else self._progress("in_progress")

    def token(self, index: int, deltas: list[Delta]) -> Iterator[str]:
        for delta in deltas:
            if self._open and self._open[0].kind != delta.kind:
                yield from self._close_text("completed")
            yield from self._add_call(delta) if delta.kind == "call" else self._add_text(delta)

    def end(self) -> str:
        closing = "".join(self._close_last())
        response = self._finish()
        return closing + self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> str:
        details = error.for_openai()["error"]
        # The specification has the fields at the top, but the SDKs raise only for an `error`.
        flat = {name: details[name] for name in ("code", "message", "param")}
        event = self._event("error", **flat, error=details)
        # A response's error has a closed set of codes. Codex tries again after the first.
        is_ours = error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
        cause = {"code": "server_error" if is_ours else "invalid_prompt", "message": str(error)}
        response = self._response("failed") | {"error": cause}
        return event + self._event("response.failed", response=response)

    def whole(self) -> _Json:
        """What the stream would end with."""
        for kind, run in itertools.groupby(self._reader.deltas, lambda delta: delta.kind):
            deltas = list(run)
            if kind != "call":
                deltas = [Delta(kind, "".join(delta.text for delta in deltas))]
            list(self.token(0, deltas))
        list(self._close_last())
        return self._finish()

    def _add_text(self, delta: Delta) -> Iterator[str]:
        self._open.append(delta)
        item = self._text_item("in_progress", [])
        if len(self._open) == 1:
            yield self._item_event("added", item)
            yield self._part_event("added", item, _part(delta.kind, ""))
        yield self._text_event("delta", item, delta.text)

    def _close_text(self, status: str) -> Iterator[str]:
        part = _part(self._open[0].kind, "".join(delta.text for delta in self._open))
        item = self._text_item(status, [part])
        yield self._text_event("done", item, part["text"])
        yield self._part_event("done", item, part)
        yield self._item_event("done", item)
        self._done.append(item)
        self._open = []

    def _close_last(self) -> Iterator[str]:
        if not self._open and not self._done:  # An empty reply is still a turn.
            yield from self._add_text(Delta("content", ""))
        if self._open:
            yield from self._close_text(self._status)

    def _add_call(self, call: Delta) -> Iterator[str]:
        item = self._call_item(call)
        begun = item | {"status": "in_progress"}
        if item["type"] in _TEXT_EVENTS:
            field = _TEXT_EVENTS[item["type"]][1]
            yield self._item_event("added", begun | {field: ""})
            yield self._text_event("delta", item, item[field])
            yield self._text_event("done", item, item[field])
        else:
            yield self._item_event("added", begun)
        yield self._item_event("done", item)
        self._done.append(item)

    def _text_item(self, status: str, content: list[_Json]) -> _Json:
        if self._open[0].kind == "reasoning":
            return self._item("reasoning", "rs", status) | {"summary": [], "content": content}
        return self._item("message", "msg", status) | {"role": "assistant", "content": content}

    def _call_item(self, call: Delta) -> _Json:
        callee = self._callees[call.name]
        fields: _Json = {"call_id": f"{self._reader.call_id}{next(self._call_numbers)}"}
        if callee.type == SEARCH:
            fields |= {"execution": "client", "arguments": json.loads(call.text)}
            return self._item("tool_search_call", "tsc") | fields
        fields["name"] = callee.name
        if callee.namespace is not None:
            fields["namespace"] = callee.namespace
        if callee.type == "custom":
            fields["input"] = json.loads(call.text)[INPUT]
            return self._item("custom_tool_call", "ctc") | fields
        return self._item("function_call", "fc") | fields | {"arguments": call.text}

    def _item(self, kind: str, id_prefix: str, status: str = "completed") -> _Json:
        return {"id": f"{id_prefix}_{self._name}{len(self._done)}", "type": kind, "status": status}

    def _event(self, kind: str, **fields: object) -> str:
        return named_event(kind, sequence_number=next(self._event_numbers), **fields)

    def _progress(self, stage: str) -> str:
        return self._event(f"response.{stage}", response=self._response("in_progress"))

    def _item_event(self, stage: str, item: _Json) -> str:
        return self._event(f"response.output_item.{stage}", output_index=len(self._done), item=item)

    def _part_event(self, stage: str, item: _Json, part: _Json) -> str:
        return self._event(f"response.content_part.{stage}", **self._place(item), part=part)

    def _text_event(self, stage: str, item: _Json, text: str) -> str:
        name, field = _TEXT_EVENTS[item["type"]]
        fields = self._place(item) | {"delta" if stage == "delta" else field: text}
        if item["type"] == "message":
            fields["logprobs"] = []
        return self._event(f"{name}.{stage}", **fields)

    def _place(self, item: _Json) -> _Json:
        place = {"item_id": item["id"], "output_index": len(self._done)}
        return place | {"content_index": 0} if "content" in item else place

    @property
    def _status(self) -> str:
        return "incomplete" if self._reader.completion.finish_reason == "length" else "completed"

    def _response(self, status: str) -> _Json:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return self._head | unknown | {"status": status, "output": self._done}

    def _finish(self) -> _Json:
        response = self._response(self._status) | {"usage": self._usage()}
        if self._status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._on_end(response)
        return response

    def _usage(self) -> _Json:
        completion = self._reader.completion
        read, written = len(completion.prompt_token_ids), len(completion.token_ids)
        cached = {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": read,
            "input_tokens_details": cached,
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self._reader.reasoning_tokens},
            "total_tokens": read + written,
        }


def _part(kind: str, text: str) -> _Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
