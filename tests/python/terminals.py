"""Runs the `abyssal` command on a pseudo-terminal, and reads what a person would see."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess
import termios
import tty

import commands

PATIENCE = 120
ENTER, ALT_ENTER, UP, CTRL_C, CTRL_D = "\r", "\x1b\r", "\x1b[A", "\x03", "\x04"
# Bracketed paste is turned on when the editor starts to read, and again for the reply.
_MARKING_PASTES = "\x1b[?2004h"
_PART = re.compile(r"\x1b\[([\d;?]*)([A-Za-z])|(.)", re.DOTALL)


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def rows_of(output, width, height):
    """All that a terminal would hold, with what has scrolled away. It knows the few codes in use.

    Every character takes one column.
    """
    rows, row, column = [[]], 0, 0
    for number, code, character in _PART.findall(output):
        count = int(number) if number.isdigit() else 1
        if character == "\n" or (character and character != "\r" and column == width):
            row, column = row + 1, 0
            rows += [[] for _ in range(row + 1 - len(rows))]
        if character == "\r":
            column = 0
        elif character and character != "\n":
            assert character.isprintable(), ascii(character)
            rows[row] += " " * (column + 1 - len(rows[row]))
            rows[row][column] = character
            column += 1
        elif code == "A":
            row -= count
            assert row >= max(len(rows) - height, 0), "that row has scrolled away"
        elif code == "J":
            rows[row:] = [rows[row][:column], *([] for _ in rows[row + 1 :])]
        else:
            assert code in ("", "m"), code
    return "\n".join("".join(each).rstrip() for each in rows).rstrip().split("\n")


class Terminal:
    def __init__(self, process, keyboard):
        self.process = process
        self.output = ""
        self._keyboard = keyboard
        self._unread = b""

    def press(self, keys):
        os.write(self._keyboard, keys.encode())

    def edits_lines(self):
        """Whether the terminal itself does, and so would cut a long one."""
        return bool(termios.tcgetattr(self._keyboard)[tty.LFLAG] & termios.ICANON)

    def until(self, text):
        """What comes before it, as plain words."""
        while text.encode() not in self._unread:
            assert select.select([self._keyboard], [], [], PATIENCE)[0], self._unread
            self._unread += os.read(self._keyboard, 65536)
        before, _, self._unread = self._unread.partition(text.encode())
        self.output += before.decode() + text
        return " ".join(re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", before.decode()).split())

    def until_prompt(self):
        return self.until(_MARKING_PASTES)

    def send(self, keys):
        self.press(keys + ENTER)
        self.until(_MARKING_PASTES)

    def say(self, keys):
        """What the chat answers, without the editor's echo."""
        self.send(keys)
        return self.until_prompt()


@contextlib.contextmanager
def chatting(*arguments, state, env=None):
    """At its first prompt. It must end well, by Ctrl-D if the test has not ended it."""
    keyboard, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    before = termios.tcgetattr(device)

    def take_terminal():
        os.login_tty(device)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    own = {"TERM": "xterm", "XDG_STATE_HOME": str(state), "NO_COLOR": "", "ABYSSAL_HISTORY": ""}
    line = commands.command_line("chat", *arguments, "--threads", 1)
    environment = os.environ | commands.OFFLINE | own | (env or {})
    with subprocess.Popen(line, env=environment, preexec_fn=take_terminal) as process:
        try:
            terminal = Terminal(process, keyboard)
            terminal.until_prompt()
            yield terminal
            terminal.press(CTRL_D)
            assert process.wait(PATIENCE) == 0
            assert termios.tcgetattr(device) == before
        finally:
            process.kill()
            os.close(keyboard)
            os.close(device)
