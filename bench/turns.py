"""Times several streams of tokens side by side, so that a machine's moods reach all alike."""

import itertools
import time
from collections.abc import Iterator, Sequence

TURN = 12  # Tokens.


def in_turns(streams: Sequence[Iterator[object]]) -> list[float]:
    """The seconds that each takes from its first token to its last."""
    for stream in streams:
        next(stream)
    seconds = [0.0] * len(streams)
    running = list(enumerate(streams))
    while running:
        for index, stream in running.copy():
            started = time.perf_counter()
            if len(list(itertools.islice(stream, TURN))) < TURN:
                running.remove((index, stream))
            seconds[index] += time.perf_counter() - started
        running.reverse()
    return seconds
