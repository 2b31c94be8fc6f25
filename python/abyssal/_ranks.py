"""This process as one of several that run a model."""

import atexit
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from abyssal import _arguments, _core
from abyssal._errors import Error

DEFAULT_TIMEOUT = 60.0

# Open MPI's, and that of MPICH and Intel MPI.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

_joined: dict[str, _core.Ranks] = {}  # A process can join only once.


def launcher_kind() -> str | None:
    """What to join, if a launcher has started several copies of this program."""
    return "mpi" if any(os.environ.get(name, "1") != "1" for name in _MPI_SIZES) else None


def join(kind: object, timeout: object) -> _core.Ranks | None:
    if kind is None:
        return None
    if kind != "mpi":
        raise _arguments.wrong("ranks", '"mpi" or None', kind)
    if kind not in _joined:
        ranks = _joined[kind] = _core.join_mpi(_arguments.number("rank_timeout", timeout))
        atexit.register(ranks.leave, "")
        if ranks.seat.ranks == 1 and launcher_kind() == kind:
            raise Error("the launcher belongs to another MPI than the one abyssal was built with")
    return _joined[kind]


def is_follower() -> bool:
    return any(ranks.seat.rank > 0 for ranks in _joined.values())


def follow_unless_first(options: _core.Options, locate: Callable[[], Path | _core.Shape]) -> None:
    """Returns only on rank 0. The others work for it, and then exit."""
    if options.ranks is not None and options.ranks.seat.rank > 0:
        _follow(options.ranks, options, locate)


def _follow(
    ranks: _core.Ranks, options: _core.Options, locate: Callable[[], Path | _core.Shape]
) -> NoReturn:
    try:
        _core.follow(locate(), options)
    except (Error, OSError) as error:
        # Rank 0 reports it. A failing status here would make the launcher cut that short.
        if not ranks.leave(str(error)):
            raise
    raise SystemExit(0)
