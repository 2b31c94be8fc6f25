"""The flags that spread a model over several processes."""

import dataclasses
import os
import signal
import sys
from dataclasses import dataclass
from typing import Annotated

import typer
from typer import Option

from abyssal._cli import launcher, numa
from abyssal._cli.flags import ExpertSplit, UsageError
from abyssal._runtime import process_group, torch_options
from abyssal._runtime.options import ABOUT, Arguments

_MAX_LAUNCHED = 256


@dataclass(frozen=True)
class RankFlags:
    ranks: Annotated[
        str,
        Option(help="Start this many processes, or with numa one a node. auto joins a launcher's."),
    ] = "auto"
    expert_split: ExpertSplit = Arguments.expert_split
    rank_timeout: Annotated[float, Option(min=1, help=ABOUT["rank_timeout"].help)] = (
        Arguments.rank_timeout
    )

    def processors(self) -> list[list[int]]:
        """For each rank that is to be started here, those that it may use."""
        if self.ranks == "numa":
            return numa.nodes()
        if self.ranks in ("auto", "mpi"):
            return []
        if self.ranks not in map(str, range(1, _MAX_LAUNCHED + 1)):
            raise UsageError(f"--ranks takes auto, numa, mpi or a count up to {_MAX_LAUNCHED}")
        return [sorted(os.sched_getaffinity(0))] * int(self.ranks)

    def start(self, engine: Arguments) -> Arguments:
        """Joins the other ranks, and adds to `engine` the arguments that are about them.

        If they have yet to be started, it runs the whole command that way instead, and exits.
        """
        kind = {"auto": process_group.launcher_kind(), "mpi": "mpi"}.get(self.ranks)
        if launcher.is_launched():
            kind = "mpi"
        elif len(processors := self.processors()) > 1:
            if process_group.launcher_kind():
                raise UsageError("--ranks starts ranks itself, so it does not go with a launcher")
            if engine.device.startswith(torch_options.PREFIX):
                raise UsageError("start the ranks of a PyTorch device with torchrun")
            raise typer.Exit(launcher.launch(processors))

        if (
            ranks := process_group.join(kind, self.rank_timeout, engine.device)
        ) and ranks.seat.rank > 0:
            # Rank 0 decides when the job ends, which may be after it has drained.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        elif ranks and kind == "mpi" and engine.threads is None and not launcher.is_launched():
            _warn_of_binding(ranks.seat.local_ranks)
        return dataclasses.replace(
            engine, ranks=kind, expert_split=self.expert_split, rank_timeout=self.rank_timeout
        )


def _warn_of_binding(local_ranks: int) -> None:
    """Open MPI gives each of two ranks a single core, unless it is told otherwise."""
    own, offered = len(os.sched_getaffinity(0)), len(os.sched_getaffinity(os.getppid()))
    if 2 * own * local_ranks <= offered:
        print(
            f"Each rank may use only {own} of {offered} processors: "
            "give mpirun --bind-to numa, or --bind-to none.",
            file=sys.stderr,
        )
