"""The commands that start with a slash."""

import dataclasses
import difflib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from abyssal._cli.chatting import saved
from abyssal._cli.chatting.grammar import Order
from abyssal._cli.chatting.session import Session, Transcript
from abyssal._cli.output import print_facts, print_note
from abyssal._errors import Error

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_KEYS = {
    '"""': "Begin and end a message of several lines",
    "Alt-Enter": "Begin a line, as does \\ and Enter",
    "Up, Ctrl-R": "Recall or search what you typed",
    "Ctrl-C": "Stop a reply, or drop what is typed",
    "//word": "Send a message that starts with /word",
}


class _Command(NamedTuple):
    run: Callable[[Session, str], None]
    argument: str
    help: str


def obey(session: Session, order: Order) -> None:
    if (command := COMMANDS.get(order.command)) is None:
        close = difflib.get_close_matches(order.command, COMMANDS, 1, cutoff=0.7)
        advice = f"did you mean /{close[0]}?" if close else "/help lists them."
        raise Error(
            f"/{order.command} is not a command: {advice} To send it, type //{order.command}"
        )
    if order.argument and not command.argument:
        raise Error(f"/{order.command} takes nothing more. To send it, type //{order.command}")
    command.run(session, order.argument)


def _help(session: Session, _: str) -> None:
    names: dict[_Command, list[str]] = {}
    for name, command in COMMANDS.items():
        names.setdefault(command, []).append(f"/{name}")
    facts = {f"{', '.join(each[:2])} {it.argument}".strip(): it.help for it, each in names.items()}
    print_facts(facts | (_KEYS if session.is_interactive else {}))


def _leave(session: Session, _: str) -> None:
    session.is_over = True


def _clear(session: Session, _: str) -> None:
    session.change(Transcript(session.transcript.system))
    print_note("Cleared. /undo brings it back.")


def _undo(session: Session, _: str) -> None:
    if not session.undo():
        raise Error("there is nothing to undo")
    print_note(f"Undone. {_extent(session.transcript)}")


def _retry(session: Session, _: str) -> None:
    whole = session.transcript
    questions = [index for index, turn in enumerate(whole.turns) if turn["role"] == "user"]
    if not questions:
        raise Error("there is no message to answer again")
    before = dataclasses.replace(whole, turns=whole.turns[: questions[-1]])
    session.ask(whole.turns[questions[-1]]["content"], before)


def _system(session: Session, text: str) -> None:
    if text:
        system = None if text == "none" else text
        session.change(dataclasses.replace(session.transcript, system=system))
    shown = session.transcript.system
    print_note("There is no system message." if shown is None else f"System message: {shown}")


def _think(session: Session, typed: str) -> None:
    word = typed.lower() or ("off" if session.template.reasons(session.llm) else "on")
    if word not in ("on", "off", "none", *_EFFORTS):
        raise Error(f"/think takes on, off or an effort ({', '.join(_EFFORTS)}), not {typed!r}")
    effort = word if word in _EFFORTS else session.template.reasoning_effort
    is_on = word not in ("off", "none")
    template = dataclasses.replace(
        session.template, think=is_on, reasoning_effort=effort if is_on else None
    )
    if template.reasons(session.llm) != is_on:
        raise Error(f"this model's reasoning can't be turned {'on' if is_on else 'off'}")
    session.template = template
    print_note(f"Reasoning is {f'on, at {word} effort' if word in _EFFORTS else word}.")


def _save(session: Session, typed: str) -> None:
    path, messages = _path("/save", typed), session.transcript.messages
    if not messages:
        raise Error("there is nothing to save yet")
    verb = "Replaced" if os.path.exists(path) else "Saved"
    saved.save(path, messages)
    print_note(f"{verb} {path}.")


def _load(session: Session, typed: str) -> None:
    session.change(Transcript.of(saved.load(_path("/load", typed))))
    print_note(f"Loaded. {_extent(session.transcript)}")


def _path(command: str, typed: str) -> Path:
    """Terminals put quotes around a file that is dropped on them."""
    is_quoted = len(typed) > 1 and typed[0] == typed[-1] and typed[0] in "'\""
    name = typed[1:-1] if is_quoted else typed
    if not name or "\0" in name:
        raise Error(f"{command} needs a file, as in {command} chat.json")
    return Path(os.path.expanduser(name))


def _extent(transcript: Transcript) -> str:
    if not transcript.turns:
        return "The conversation is empty."
    last = " ".join(transcript.turns[-1]["content"].split())
    end = last if len(last) <= 200 else f"...{last[-200:]}"
    return f"Message {len(transcript.turns)} is the last: {end}"


COMMANDS = {
    "clear": _Command(_clear, "", "Start afresh"),
    "retry": _Command(_retry, "", "Answer the last message again"),
    "undo": _Command(_undo, "", "Take back the last change"),
    "think": _Command(_think, "[HOW]", "Reasoning: on, off, low, high or max"),
    "system": _Command(_system, "[TEXT]", "Show or set the system message; none drops it"),
    "save": _Command(_save, "FILE", "Save the conversation"),
    "load": _Command(_load, "FILE", "Go on with a saved one"),
    **dict.fromkeys(("help", "?"), _Command(_help, "", "Show this")),
    **dict.fromkeys(("bye", "exit", "quit"), _Command(_leave, "", "Leave, as does Ctrl-D")),
}
