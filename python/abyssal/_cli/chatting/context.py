"""Fits a conversation into the model's context, by leaving its oldest turns out of the prompt."""

import bisect
from collections.abc import Callable, Sequence

from abyssal._chat.length import PromptTooLongError
from abyssal._chat.prompter import Prompt
from abyssal._cli.chatting.saved import Message


def first_shown(
    turns: Sequence[Message], start: int, render: Callable[[int], Prompt], context: int
) -> int:
    """The question, from `start` on, with which a prompt that had grown too long should begin.

    It then takes half the context at most, since each move costs the whole prefix cache.
    """

    def leaves_half(index: int) -> bool:
        try:
            return len(render(index).tokens) <= context // 2
        except PromptTooLongError:
            return False

    questions = [index for index in range(start, len(turns)) if turns[index]["role"] == "user"]
    return questions[bisect.bisect_left(questions, True, hi=len(questions) - 1, key=leaves_half)]


def room_for_reply(context: int, max_tokens: int | None) -> int:
    return min(context // 8, max_tokens or context)
