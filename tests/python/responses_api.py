"""Calls the Responses API, and holds all that comes back to the `openai` package's own types."""

import json

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from servers import RESPONSES

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def respond(server, stream=False, **body):
    """The response, whole or from the end of its stream."""
    if stream:
        return checked_events(server.post(RESPONSES, stream=True, **body))[-1]["response"]
    response = server.answer(RESPONSES, **body)
    Response.model_validate(response, strict=True)
    return response


def checked_events(reply):
    """They are in order, and unless the last is a failure, they add up to its response."""
    assert reply.status_code == 200, reply.text
    events = []
    for block in reply.text.split("\n\n"):
        if block and not block.startswith(":"):
            name, data = block.split("\n")
            events.append(event := json.loads(data.removeprefix("data: ")))
            assert name == f"event: {_EVENT.validate_python(event, strict=True).type}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    if response["status"] != "failed":
        places = [event["output_index"] for event in events if "output_index" in event]
        assert places == sorted(places)
        assert set(places) == set(range(len(response["output"])))
        for index, item in enumerate(response["output"]):
            _check_item(item, [event for event in events if event.get("output_index") == index])
    return events


def _check_item(item, events):
    added, *between, done = events
    assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
    assert (done["type"], done["item"]) == ("response.output_item.done", item)
    assert all(event["item_id"] == item["id"] for event in between)
    if item["type"] != "tool_search_call":
        assert text_of(added["item"]) == ""
        assert "".join(event.get("delta", "") for event in between) == text_of(item)


def text_of(item):
    if "content" in item:
        return "".join(part["text"] for part in item["content"])
    return item["input" if item["type"] == "custom_tool_call" else "arguments"]


def contents(response):
    return [(item["type"], text_of(item)) for item in response["output"]]
