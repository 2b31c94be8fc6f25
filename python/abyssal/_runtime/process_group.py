"""This process as one of several that run a model."""

import atexit
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from abyssal import _arguments, _core
from abyssal._errors import Error
from abyssal._runtime import torch_options

# For each launcher, a variable that it sets, and the one that holds the number of ranks.
_LAUNCHERS = (
    ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpi", "MPI_LOCALNRANKS", "PMI_SIZE"),  # MPICH and Intel MPI. Slurm alone sets only the last.
    ("torch", "TORCHELASTIC_RUN_ID", "WORLD_SIZE"),
)
_SEAT_TAKEN = "ABYSSAL_SEAT_TAKEN"  # A rank's subprocesses inherit the launcher's variables.

_joined: dict[str, _core.Ranks] = {}  # A process can join only once.
user_signalled = threading.Event()
"""Set if a signal is known to be the user's, and not a launcher's answer to a lost rank."""


def launcher_kind() -> str | None:
    """What to join, if a launcher has started several copies of this program."""
    for kind, sign, size in () if _SEAT_TAKEN in os.environ else _LAUNCHERS:
        if sign in os.environ and os.environ.get(size, "1") != "1":
            return kind
    return None


def join(kind: object, timeout: object, device: str) -> _core.Ranks | None:
    seconds = _arguments.number("rank_timeout", timeout)
    if kind is None:
        return None
    if not isinstance(kind, str) or kind not in ("mpi", "torch"):
        raise _arguments.wrong("ranks", '"mpi", "torch" or None', kind)
    if (kind == "torch") != device.startswith(torch_options.PREFIX):
        raise Error("start the ranks of a PyTorch device with torchrun, and all others with mpirun")
    if kind not in _joined:
        ranks = _joined[kind] = (
            _core.join_mpi(seconds) if kind == "mpi" else _join_torch(device, seconds)
        )
        atexit.register(ranks.leave, "")
        if ranks.seat.ranks == 1 and launcher_kind() == kind:
            raise Error(
                "the launcher belongs to another MPI than the one abyssal was built with; "
                "for separate copies, pass --ranks 1"
            )
        os.environ[_SEAT_TAKEN] = "1"
    return _joined[kind]


def _join_torch(device: str, timeout: float) -> _core.Ranks:
    opened = torch_options.open_device(device, is_one_of_several=True)
    from abyssal._torch import distributed

    return distributed.join(opened, timeout)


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
