"""Reads the text that a user hands a command, in a file or on standard input."""

import contextlib
import fcntl
import os
import select
import stat
import struct
import sys
import termios
from collections.abc import Iterator
from typing import TextIO

from abyssal._cli.output import print_warning
from abyssal._errors import Error

STANDARD_INPUT = "-"
# In characters, and many times any model's context.
MOST_TEXT = 64_000_000
_PATIENCE_SECONDS = 2


def read_text(source: str, limit: int | None = MOST_TEXT) -> str:
    with _opened(source) as file:
        return _checked(source, file.read(-1 if limit is None else limit + 1), limit)


def read_lines(source: str) -> Iterator[str]:
    """Each as soon as it comes, without its ending."""
    with _opened(source) as file:
        while line := file.readline(MOST_TEXT + 1):
            yield _checked(source, line, MOST_TEXT).removesuffix("\n")


def has_input_to_add(may_add: bool) -> bool:
    """Whether to read a standard input that no flag has named. If it is left, that is said.

    Scripts pass on pipes that nobody will write to, and loops pass on their remaining lines.
    """
    mode = os.fstat(0).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
        return False
    is_ours = may_add and (os.lseek(0, 0, os.SEEK_CUR) == 0 if stat.S_ISREG(mode) else _is_own())
    if select.select([0], [], [], _PATIENCE_SECONDS if is_ours else 0)[0]:
        [unread] = struct.unpack("i", fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
        if is_ours or not unread:
            return bool(unread)
    print_warning("Standard input is left unread: `-f -` waits for it, and `</dev/null` is quiet.")
    return False


def _is_own() -> bool:
    """Whether the pipe was made for this command, and is not its caller's input too."""
    try:
        return not os.path.samestat(os.fstat(0), os.stat(f"/proc/{os.getppid()}/fd/0"))
    except OSError:
        return True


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
