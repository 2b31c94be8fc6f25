"""Starts ranks on this machine, so that the command looks like one process from outside.

mpirun would put pipes between the user and rank 0, and end the job at any signal. So it runs in a
session of its own, and rank 0 is handed this process's streams and signals over a socket.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import threading
from collections.abc import Iterator
from pathlib import Path

from abyssal import _core
from abyssal._errors import Error
from abyssal._runtime import process_group

_VARIABLE = "ABYSSAL_LAUNCH"
_STREAMS = (0, 1, 2)
# Whoever runs this command as root, as in most containers, has already made that choice.
_AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# Shared memory alone. By default each rank would also listen for anyone on the network.
_NO_PORTS = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}

_launcher: socket.socket | None = None  # On rank 0.
_is_launched = False


def launch(processors: list[list[int]]) -> int:
    """Repeats the command on one rank for each set of processors, and returns rank 0's status."""
    if not _core.has_mpi():
        _core.join_mpi(1)  # It says what to install.
    if (mpirun := shutil.which("mpirun")) is None:
        raise Error("--ranks needs mpirun, which is not on the PATH (on Debian, openmpi-bin)")
    count = len(processors)
    line = [mpirun, "-n", str(count), "-host", f"localhost:{count}", "--bind-to", "none"]
    with (
        _terminal_kept(),
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX) as listener,
        Path(folder, "log").open("w+", errors="replace") as log,
    ):
        # The arguments are the user's text, which mpirun would parse.
        Path(folder, "job").write_text(json.dumps([sys.argv[1:], processors]))
        with contextlib.chdir(folder):  # A socket's path must be short.
            listener.bind("socket")
        listener.listen()
        with subprocess.Popen(
            # -P: the current folder may be a model's, whose code must never be imported.
            [*line, sys.executable, "-P", "-m", "abyssal"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_NO_PORTS | os.environ | _AS_ROOT | {_VARIABLE: folder},
            start_new_session=True,
        ) as job:
            try:
                status = _attend(listener, job)
            except BaseException:
                job.terminate()
                raise
        if status is None:  # Only mpirun knows why.
            log.seek(0)
            sys.stderr.write(log.read())
        return 1 if status is None else status


@contextlib.contextmanager
def _terminal_kept() -> Iterator[None]:
    """Rank 0 may be ended while it edits a line, with echo off."""
    settings = termios.tcgetattr(0) if os.isatty(0) else None
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # It has hung up.
            if settings and termios.tcgetattr(0) != settings:
                termios.tcsetattr(0, termios.TCSANOW, settings)


def _attend(listener: socket.socket, job: subprocess.Popen[bytes]) -> int | None:
    while not select.select([listener], [], [], 0.1)[0]:
        if job.poll() is not None:
            return None
    passed_on: set[int] = set()
    with listener.accept()[0] as leader:

        def pass_on(number: int, _: object) -> None:
            passed_on.add(number)
            with contextlib.suppress(OSError):
                leader.send(bytes([number]))

        socket.send_fds(leader, [b" "], _STREAMS)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, pass_on)
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # Rank 0 would keep reading the terminal.
        with contextlib.suppress(ConnectionError):
            if status := leader.recv(1):
                return status[0]
    # mpirun's status is that of the first rank to fail. With 1, rank 0 has said why.
    return job.wait() if job.wait() == 1 or job.wait() - 128 in passed_on else None


def is_launched() -> bool:
    return _is_launched


def take_seat() -> None:
    """If this is a launched rank, takes its arguments and its processors.

    Threads that start later stay on those, and so does their memory.
    """
    global _launcher, _is_launched
    if (folder := os.environ.pop(_VARIABLE, None)) is None:
        return
    _is_launched = True
    sys.argv[1:], processors = json.loads(Path(folder, "job").read_text())
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
    os.sched_setaffinity(0, processors[rank])
    if rank > 0:
        return
    _launcher = socket.socket(socket.AF_UNIX)
    with contextlib.chdir(folder):
        _launcher.connect("socket")
    received = socket.recv_fds(_launcher, 1, len(_STREAMS))[1]
    for stream, descriptor in zip(_STREAMS, received, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    threading.Thread(target=_obey, args=(_launcher, threading.get_ident()), daemon=True).start()


def _obey(launcher: socket.socket, main_thread: int) -> None:
    with contextlib.suppress(ConnectionError):
        while number := launcher.recv(1):
            if number[0] == signal.SIGTERM:
                process_group.user_signalled.set()
            signal.pthread_kill(main_thread, number[0])
    if _launcher is not None:  # It was killed, and would want the job to follow.
        signal.raise_signal(signal.SIGKILL)


def report(status: int) -> int:
    """Passes the status to the launcher, if there is one, and returns that to exit with."""
    global _launcher
    if _launcher is None:
        return status
    launcher, _launcher = _launcher, None
    launcher.send(bytes([status]))
    return 0
