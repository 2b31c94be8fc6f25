"""Writes a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from abyssal._chat import schemas

ANY_TEXT = "/(?s:.*)/"

# Otherwise the text that all alternatives start with is forced in tokens of its own, which rules
# out the model's tags wherever two of them begin alike.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Grammar:
    """Each method adds a rule, and returns its name for use in later ones."""

    def __init__(self, budget: schemas.Budget) -> None:
        self.budget = budget
        self._rules: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *self._rules])

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def terminal(self, body: str) -> str:
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def either(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        return self.rule(f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def json(self, schema: schemas.Schema, strict: bool) -> str:
        """Unless `strict`, keywords that cannot be enforced are passed over."""
        # Free white space would let a model pad its reply for ever.
        options = {
            "item_separator": ", ",
            "key_separator": ": ",
            "whitespace_flexible": False,
            "lenient": not strict,
            "coerce_one_of": not strict,
        }
        prepared = schemas.for_generation(schema, may_close='"allOf"' not in json.dumps(schema))
        assert isinstance(prepared, dict)
        return self.rule(f"%json {json.dumps(prepared | {'x-guidance': options})}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
