"""What each family's way of writing tool calls offers."""

from collections.abc import Sequence
from typing import Protocol

from abyssal._chat.grammar import Grammar
from abyssal._chat.scanner import Reading, Scanner
from abyssal._chat.tools import Offer, Tool


class Syntax(Protocol):
    @property
    def trigger(self) -> str:
        """The text that ends the content and starts the calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that a tokenizer may hold as special tokens, which decoding would drop."""

    def read(self, scanner: Scanner, offer: Offer) -> Reading[bool]:
        """Reads the calls after the trigger. True if the reply should end there."""

    def rule(self, grammar: Grammar, tools: Sequence[Tool], repeats: bool) -> str:
        """The grammar of what follows the trigger: one call of one of `tools`, or several."""
