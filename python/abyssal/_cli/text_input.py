"""Reads the text that a user hands a command, in a file or on standard input."""

import contextlib
import fcntl
import os
import select
import stat
import sys
import termios
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from abyssal._cli import launcher
from abyssal._cli.output import print_note, print_warning
from abyssal._errors import Error

STANDARD_INPUT = "-"
# In characters, and many times any model's context.
MOST_TEXT = 64_000_000
_QUIET_SECONDS = 2  # A longer wait is explained.


def read_text(source: str, limit: int | None = MOST_TEXT) -> str:
    with _opened(source) as file:
        return _checked(source, file.read(-1 if limit is None else limit + 1), limit)


def read_lines(source: str) -> Iterator[str]:
    """Each as soon as it comes, without its ending."""
    with _opened(source) as file:
        while line := file.readline(MOST_TEXT + 1):
            yield _checked(source, line, MOST_TEXT).removesuffix("\n")


def added_input(may_add: bool) -> str:
    """A standard input that no flag has named, if it is this command's. If not, that is said.

    What it is decides, and never how soon it comes. Loops pass on their remaining lines, and
    Node gives each child a socket that it never closes.
    """
    mode = os.fstat(0).st_mode
    is_unread_file = stat.S_ISREG(mode) and os.lseek(0, 0, os.SEEK_CUR) == 0
    if may_add and (is_unread_file or (stat.S_ISFIFO(mode) and _is_own_pipe())):
        if not select.select([0], [], [], _QUIET_SECONDS)[0]:
            print_warning("Waiting for standard input: `</dev/null` leaves it out.")
        if not (text := read_text(STANDARD_INPUT)).strip():
            print_note("Standard input is empty.")
        return text
    if (stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)) and not _has_ended():
        print_warning("Standard input is left unread: `-f -` reads it, and `</dev/null` is quiet.")
    return ""


def _has_ended() -> bool:
    is_ready = bool(select.select([0], [], [], 0)[0])
    return is_ready and not any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))


def _is_own_pipe() -> bool:
    """Whether it was made for this command, and is not its caller's input too.

    A wrapper such as `timeout` or `uv run` is no caller. Its arguments end with this command's.
    """
    arguments = b"".join(b"\0" + os.fsencode(each) for each in sys.argv[1:]) + b"\0"
    try:
        caller = _parent_of(os.getppid()) if launcher.is_launched() else os.getppid()
        while Path(f"/proc/{caller}/cmdline").read_bytes().endswith(arguments):
            caller = _parent_of(caller)
        return not os.path.samestat(os.fstat(0), os.stat(f"/proc/{caller}/fd/0"))
    except OSError:
        return True


def _parent_of(process: int) -> int:
    return int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])


@contextlib.contextmanager
def _opened(source: str) -> Iterator[TextIO]:
    is_file = source != STANDARD_INPUT
    target = os.path.expanduser(source) if is_file else sys.stdin.fileno()
    try:
        with open(target, encoding="utf-8-sig", closefd=is_file) as file:
            yield file
    except OSError as error:
        raise Error(f"{_name(source)}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise _not_text(source) from error


def _checked(source: str, text: str, limit: int | None) -> str:
    if "\0" in text:  # As in UTF-16 without a byte order mark.
        raise _not_text(source)
    if limit is not None and len(text) > limit:
        raise Error(f"{_name(source)} is longer than the limit of {limit:,} characters")
    return text


def _not_text(source: str) -> Error:
    return Error(f"{_name(source)} is not UTF-8 text: save it as UTF-8")


def _name(source: str) -> str:
    return "standard input" if source == STANDARD_INPUT else source
