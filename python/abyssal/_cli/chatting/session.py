"""A conversation with a model: what has been said, and the next reply."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from abyssal._chat.length import PromptTooLongError
from abyssal._chat.prompter import Prompt
from abyssal._chat.reply import Delta, ReplyFormat, ReplyParser, assemble
from abyssal._cli import flags
from abyssal._cli.chatting import context
from abyssal._cli.chatting.saved import Message
from abyssal._cli.output import print_note, print_warning
from abyssal._cli.replies import Reply, describe_context, print_reply
from abyssal._errors import Error
from abyssal._runtime.llm import LLM, info_of, prompter_of


@dataclass(frozen=True)
class Transcript:
    system: str | None
    turns: tuple[Message, ...] = ()
    start: int = 0
    """The model is not shown the turns before this."""
    is_full: bool = False
    """The last reply reached the end of the context, so another try must start later."""

    @staticmethod
    def of(messages: Sequence[Message]) -> "Transcript":
        if messages and messages[0]["role"] == "system":
            return Transcript(messages[0]["content"], tuple(messages[1:]))
        return Transcript(None, tuple(messages))

    @property
    def messages(self) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, *self.turns]


@dataclass
class Session:
    llm: LLM
    model: str | None
    template: flags.TemplateFlags
    sampling: flags.SamplingFlags
    is_interactive: bool
    shows_markdown: bool
    is_interrupted: bool = False
    is_over: bool = False

    def __post_init__(self) -> None:
        self._states = [Transcript(self.template.system)]
        self._cached: list[int] = []

    @property
    def transcript(self) -> Transcript:
        return self._states[-1]

    def change(self, transcript: Transcript) -> None:
        self._states.append(transcript)

    def undo(self) -> bool:
        if can_undo := len(self._states) > 1:
            self._states.pop()
        return can_undo

    def ask(self, text: str, after: Transcript | None = None) -> None:
        """Until there is a reply, or part of one, the transcript stays as it was."""
        # A new message may well have room, since templates drop the reasoning before it.
        before = after or dataclasses.replace(self.transcript, is_full=False)
        turns = (*before.turns, flags.user_message(text))
        asked, prompt = self._fitted(dataclasses.replace(before, turns=turns))
        reply = Reply(self.llm, self.sampling.stream(self.llm, prompt.tokens))
        message = self._show(reply, prompt)
        if not reply.completion.token_ids:
            print_note("Stopped before the reply. The up arrow brings your message back.")
            return
        self._cached = prompt.tokens + reply.completion.token_ids
        is_full = reply.context_used >= self.llm.max_context
        self.change(Transcript(asked.system, (*turns, message), asked.start, is_full))
        if why := reply.why_cut(self.sampling):
            can_retry = is_full and self.is_interactive and len(turns) - asked.start > 1
            print_warning(why + (" /retry answers again, with more room." if can_retry else ""))
        print_note(self._summary(reply))

    def _fitted(self, asked: Transcript) -> tuple[Transcript, Prompt]:
        template = dataclasses.replace(self.template, system=asked.system)
        limit = self.llm.max_context

        def render(start: int) -> Prompt:
            return template.prompt(self.llm, list(asked.turns[start:]))

        if not self.is_interactive:  # A script gets an error, and never a model that forgets.
            return asked, render(0)
        with contextlib.suppress(PromptTooLongError):
            prompt = render(asked.start)
            room = context.room_for_reply(limit, self.sampling.max_tokens)
            if not asked.is_full and len(prompt.tokens) + room <= limit:
                return asked, prompt
        earliest = min(asked.start + asked.is_full, len(asked.turns) - 1)
        start = context.first_shown(asked.turns, earliest, render, limit)
        try:
            prompt = render(start)
        except PromptTooLongError:
            raise Error(
                f"this message alone is too long for {describe_context(self.llm)}, "
                "so it was not sent"
            ) from None
        if start > asked.start:
            print_warning(
                f"The conversation has outgrown {describe_context(self.llm)}. The model no longer "
                f"sees its first {start} messages, but /save still keeps them."
            )
        return dataclasses.replace(asked, start=start), prompt

    def _show(self, reply: Reply, prompt: Prompt) -> Message:
        """With its reasoning apart, so that a thought cut off is not taken for an answer."""
        parser = ReplyParser(prompt.format or ReplyFormat())
        reused = sum(itertools.takewhile(bool, map(operator.eq, self._cached, prompt.tokens[:-1])))
        cached = reused if info_of(self.llm).prefix_cache else 0
        pieces = reply.pieces(cached, lambda: self.is_interrupted)

        def ending() -> list[Delta]:
            is_finished = prompter_of(self.llm).stop_ids & set(reply.completion.token_ids[-1:])
            return parser.push("", "finished" if is_finished else "cut")

        if self.shows_markdown:
            from abyssal._cli.chatting.screen import Screen  # Slow to import.

            with contextlib.closing(Screen()) as screen:
                for piece in pieces:
                    screen.show(parser.push(piece))
                screen.show(ending())
        else:
            print_reply(self.llm, prompt.tokens, pieces, self.model)
            parser.push(reply.completion.text)
            ending()
        return assemble(parser.deltas, "")

    def _summary(self, reply: Reply) -> str:
        parts = ["stopped"] if reply.completion.finish_reason is None else []
        parts += [f"{rate:.1f} tokens/s"] if (rate := reply.decode_rate) else []
        parts += [f"first in {reply.prefill_seconds:.1f} s"] if reply.prefill_seconds >= 1 else []
        return ", ".join([*parts, f"context {reply.context_used}/{self.llm.max_context}"])
