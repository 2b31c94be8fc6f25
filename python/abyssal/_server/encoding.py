"""JSON for replies, in pieces where one could be large."""

import json
from collections.abc import Iterator
from http import HTTPStatus

from starlette.responses import Response

# In ASCII, since some clients split events at U+2028 and the like.
to_json = json.JSONEncoder(separators=(",", ":")).encode

COMMENT = ": keep-alive\n\n"
"""In a stream, this is no event, but shows that the connection lives."""


def named_event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {to_json({'type': kind} | fields)}\n\n"


def json_response(value: object, status: int = HTTPStatus.OK) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def json_pieces(value: object) -> Iterator[str]:
    """An iterator stands for an array, whose items are made only as they are written."""
    if isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, dict) and any(isinstance(v, dict | Iterator) for v in value.values()):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{to_json(key)}:"
            yield from json_pieces(item)
        yield "}"
    else:
        yield to_json(value)
