"""The process of `renderer`: reads a template and its variables as a line of JSON, and answers.

It runs as a script, without the rest of the package. The dialect is that of transformers.
"""

import functools
import json
import resource
import signal
import sys
import time
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

# A prompt may be this much longer than what went into it, and a megabyte more.
_MAX_GROWTH = 16
_MAX_MESSAGE = 300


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


def _answer(request: str) -> dict[str, str]:
    try:
        source, variables = json.loads(request)
        text = _compile(source).render(variables)
    except MemoryError:
        return {"error": "it needs too much memory"}
    except Exception as error:  # A template can raise whatever an expression can.
        return {"error": " ".join(str(error)[:_MAX_MESSAGE].split())}
    if len(text) > _MAX_GROWTH * len(request) + 2**20:
        return {"error": f"its output of {len(text)} characters is too long"}
    return {"text": text}


def _serve(cpu_seconds: float, memory_bytes: int) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, hard_limit))
    for request in sys.stdin:
        # SIGPROF has no handler, so it ends the process even inside one long operation.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        print(json.dumps(_answer(request)), flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]), int(sys.argv[2]))
