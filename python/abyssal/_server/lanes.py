"""Threads for work that would stall the event loop. A small job never waits for a big one."""

import asyncio
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Result = TypeVar("_Result")


class Lanes:
    def __init__(self, name: str, threads_up_to: Mapping[float, int]) -> None:
        """`threads_up_to` maps rising sizes to counts. Larger jobs share one thread."""
        counts: dict[float, int] = {**threads_up_to, math.inf: 1}
        self._pools = {size: ThreadPoolExecutor(count, name) for size, count in counts.items()}

    async def run(self, size: float, job: Callable[[], _Result]) -> _Result:
        """If this is cancelled before the job has begun, it never does."""
        pool = next(pool for largest, pool in self._pools.items() if size <= largest)
        held = [job]  # The pool would keep a cancelled job, and its data, until its turn.
        del job
        try:
            return await asyncio.wrap_future(pool.submit(lambda: held.pop()()))
        finally:
            held.clear()
