"""Holds the folders to one direction of dependency. docs/architecture.md draws the same order."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src"
PACKAGE = ROOT / "python" / "abyssal"

# Each may use only those before it.
CPP_ORDER = [
    "abyssal",  # The public headers.
    "core",
    "formats",
    "parallel",
    "backend",
    "check",
    "checkpoint",
    "weights",
    "model",
    "load",
    "ops",
    "engine",
    "tools",
]
PYTHON_ORDER = [
    "_core",
    "__version__",
    "_errors",
    "_arguments",
    "_units",
    "_progress",
    "_sandbox",
    "_models",
    "_text",
    "_chat",
    "_torch",
    "_runtime",
    "_server",
    "_cli",
    "ops",
    "__main__",
    "__init__",
]
# Headers by their pattern, and the only files that may include them.
GUARDED = {
    "a kind of attention": (
        r"model/attention/(?!kind\.h)",
        r"model/(attention/|families\.cpp)",
    ),
    "a kind of hardware": (
        r"backend/\w+/|backend/backend\.h",
        r"(backend|check|ops|tools)/|load/(devices|settings)\.|engine/model_runner\.h",
    ),
}


def includes():
    sources = [path for path in SOURCE.rglob("*") if path.suffix in (".h", ".cpp", ".cu")]
    return [
        (path.relative_to(SOURCE).as_posix(), header)
        for path in sources
        for header in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
    ]


def imports():
    """Also those inside functions."""
    found = []
    for path in PACKAGE.rglob("*.py"):
        user = path.relative_to(PACKAGE).with_suffix("").as_posix()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{user} has a relative import"
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [(start + alias.name).split(".") for alias in node.names]
                found += [(user, "/".join(name[1:])) for name in names if name[0] == "abyssal"]
    return found


def upward(edges, order):
    def level(name):
        return order.index(name.partition("/")[0])

    return [(user, used) for user, used in edges if level(used) > level(user)]


@pytest.mark.parametrize(("edges", "order"), [(includes, CPP_ORDER), (imports, PYTHON_ORDER)])
def test_dependencies_run_one_way(edges, order):
    assert upward(edges(), order) == []
    assert upward(edges(), order[::-1])  # The check can fail.


@pytest.mark.parametrize("secret", GUARDED)
def test_few_files_know_a_kind(secret):
    headers, knowing = GUARDED[secret]
    users = [user for user, header in includes() if re.match(headers, header)]
    assert users
    assert [user for user in users if not re.match(knowing, user)] == []
