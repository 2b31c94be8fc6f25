"""OpenAI's /v1/responses and its token count."""

import functools
import json
from collections.abc import Callable
from typing import Any

from abyssal._errors import Error
from abyssal._server.apis.responses_items import Item
from abyssal._server.apis.responses_output import Writer
from abyssal._server.apis.responses_request import Body, ConversationBody
from abyssal._server.bodies import MAX_BYTES, MAX_ITEMS
from abyssal._server.encoding import to_json
from abyssal._server.exchange import Plan
from abyssal._server.route import Larger
from abyssal._server.service import MAX_COUNTED_TOKENS, Service
from abyssal._server.store import Shelf, Stored


def plan(shelf: Shelf, service: Service, body: Body) -> object:
    def with_items(items: list[Item]) -> Plan:
        conversation, callees = body.conversation(items)
        prompt = service.prompter.prepare(conversation, service.prompter.longest_prompt)
        choices = service.choices([prompt], 1, body.max_output_tokens, body.sampling())
        packed = _packed(items) if body.store else None
        settings = {"model": service.name} | body.repeated()
        keep = functools.partial(_keep, shelf, packed)
        writer = Writer(settings, choices[0].reader, callees, keep)
        return Plan(choices, writer, body.stream, len(packed or b"") + len(to_json(settings)))

    return _after_its_past(shelf, body, with_items)


def count_tokens(shelf: Shelf, service: Service, body: ConversationBody) -> object:
    def with_items(items: list[Item]) -> dict[str, object]:
        prompt = service.prompter.render(body.conversation(items)[0], MAX_COUNTED_TOKENS)
        return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}

    return _after_its_past(shelf, body, with_items)


def _after_its_past(
    shelf: Shelf, body: ConversationBody, handle: Callable[[list[Item]], object]
) -> object:
    if body.previous_response_id is None:
        return handle(body.new_items())
    stored = shelf.previous(body.previous_response_id)

    def finish() -> object:
        past = [*json.loads(stored.items), *json.loads(stored.response)["output"]]
        if len(past) + len(new := body.new_items()) > MAX_ITEMS:
            raise Error(f"with its past, the conversation has more than {MAX_ITEMS} items")
        return handle([*map(Item.model_validate, past), *new])

    return Larger(stored.size, finish)


def _packed(items: list[Item]) -> bytes:
    texts = (item.model_dump_json(exclude_unset=True).encode() for item in items)
    if len(packed := b"[%s]" % b",".join(texts)) > MAX_BYTES:
        raise Error(f"a conversation of over {MAX_BYTES >> 20} MiB is too large to store")
    return packed


def _keep(shelf: Shelf, items: bytes | None, response: dict[str, Any]) -> None:
    if items is not None:
        shelf.put(response["id"], Stored(items, to_json(response).encode()))
