"""Progress bars, on standard error when that is a terminal."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

# Also the wait for the first drawing, so that quick work shows no bar and never imports rich.
_REDRAW_SECONDS = 0.25


@contextlib.contextmanager
def progress_bar(
    label: str, in_bytes: bool = False, at_once: bool = False
) -> Iterator[Callable[[int, int], None] | None]:
    """Gives a function to call with the work done and its total, or None if nobody would see."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return

    bar: Progress | None = None
    drawn_at = time.monotonic() - (_REDRAW_SECONDS if at_once else 0)

    def report(done: int, total: int) -> None:
        nonlocal bar, drawn_at
        if time.monotonic() - drawn_at < _REDRAW_SECONDS:
            return
        if bar is None:
            bar = shown.enter_context(_make_bar(in_bytes))
            bar.console.show_cursor()  # A process that is killed would leave it hidden.
            bar.add_task(label, completed=done, total=total)
        bar.update(bar.task_ids[0], completed=done, total=total, refresh=True)
        drawn_at = time.monotonic()

    with contextlib.ExitStack() as shown:
        yield report


def _make_bar(in_bytes: bool) -> Progress:
    from rich import console, progress

    return progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True) if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,  # Its thread would take a core from the engine.
        transient=True,
        redirect_stdout=False,
    )
