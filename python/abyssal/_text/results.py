"""Puts tools' results in the order of their calls.

Most formats tie a result to its call only by place, and clients send them as they finish, or never.
"""

from collections.abc import Mapping, Sequence
from typing import Any


def in_call_order(
    results: Sequence[Mapping[str, Any]], call_ids: Sequence[object]
) -> list[tuple[int, Mapping[str, Any]]]:
    """Each with its call's place. An empty result stands for one that is missing before another.

    Where the ids don't tell, the results stay in their order.
    """
    places = {str(call_id): place for place, call_id in enumerate(call_ids)}
    keys = [str(result.get("tool_call_id")) for result in results]
    if len(places) < len(call_ids) or any(key not in places for key in keys):
        return list(enumerate(results))
    order = [places[key] for key in keys]
    gaps = set(range(max(order, default=0))).difference(order)
    placed = [*zip(order, results, strict=True)]
    placed += [(gap, {"role": "tool", "content": ""}) for gap in gaps]
    return sorted(placed, key=lambda pair: pair[0])
