"""Renders a chat template with its variables. The dialect is that of transformers."""

import functools
import json
import time
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

# A prompt may be this much longer than what went into it, and a megabyte more.
_MAX_GROWTH = 16


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks what to train on, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _compile(source: str) -> jinja2.Template:
    # Not the immutable sandbox: the variables are copies, and some templates keep a queue.
    environment = jinja2.sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters.update(tojson=_to_json, from_json=lambda text: json.loads(text))
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda layout: time.strftime(layout)
    )
    return environment.from_string(source)


def answer(request: str) -> str:
    source, variables = json.loads(request)
    text = _compile(source).render(variables)
    if len(text) > _MAX_GROWTH * len(request) + 2**20:
        _refuse(f"its output of {len(text)} characters is too long")
    return text
