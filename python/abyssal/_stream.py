from collections.abc import Iterator
from typing import Self

from abyssal._completion import Completion
from abyssal._errors import Error
from abyssal._reader import Reader
from abyssal._shared_engine import Job


class Stream(Iterator[str]):
    """The text of a completion, one piece for each token, from `LLM.stream`.

    A piece is empty while a character is incomplete, or might begin a stop string. Closing or
    dropping the stream cancels the request.
    """

    completion: Completion
    """All that has been read so far."""

    def __init__(self, job: Job, reader: Reader) -> None:
        self.completion = reader.completion
        self._job = job
        self._reader = reader

    def __next__(self) -> str:
        if self._job.closed:
            raise StopIteration
        event = self._job.next_event()
        try:
            deltas = self._reader.read(event)
        except Error:
            self.close()
            raise
        if self._reader.finished:
            self.close()
        return "".join(delta.text for delta in deltas)

    def close(self) -> None:
        self._job.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def run_to_end(stream: Stream) -> Completion:
    for _ in stream:
        pass
    return stream.completion
