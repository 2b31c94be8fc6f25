from collections.abc import Iterator
from typing import Self

from abyssal._errors import Error
from abyssal._runtime.completion import Completion
from abyssal._runtime.reader import Reader, to_logprobs
from abyssal._runtime.shared_engine import RequestHandle


class Stream(Iterator[str]):
    """The text of a completion, one piece for each token, from `LLM.stream`.

    A piece is empty while a character is incomplete, or might begin a stop string. Closing or
    dropping the stream cancels the request.
    """

    completion: Completion
    """All that has been read so far."""

    def __init__(self, handle: RequestHandle, reader: Reader) -> None:
        self.completion = reader.completion
        self._handle = handle
        self._reader = reader
        self._is_torn = False

    def __next__(self) -> str:
        if self._is_torn:
            self.close()
            raise Error("the stream was interrupted while it read a token, so it cannot go on")
        if self._handle.closed:
            raise StopIteration
        self._handle.wait()
        self._is_torn = True
        try:
            text = self._read()
        except Error:
            self._is_torn = False
            self.close()
            raise
        self._is_torn = False
        return text

    def _read(self) -> str:
        reader = self._reader
        deltas = reader.read(self._handle.inbox.popleft())
        self.completion.logprobs += map(to_logprobs, reader.logprobs)
        reader.logprobs.clear()
        if reader.finished:
            self.close()
            reader.check()
        return "".join(delta.text for delta in deltas)

    def close(self) -> None:
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def is_ready(stream: Stream) -> bool:
    """Whether a piece can be read without waiting for the engine."""
    return bool(stream._handle.inbox) and not stream._handle.closed


def step(stream: Stream) -> None:
    """For a caller that has something to do between the steps of a long prompt."""
    stream._handle.step()


def run_to_end(stream: Stream) -> Completion:
    for _ in stream:
        pass
    return stream.completion
