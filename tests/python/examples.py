"""The examples in the docs, and in those of each release."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES = [*DOCS, *sorted((ROOT / "tests" / "golden").glob("examples-*.md"))]
AGENT_PACKAGE = re.compile(r"^from (agents|pydantic_ai) import", re.MULTILINE)


def blocks(language):
    fenced = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
    found = [match for page in PAGES for match in fenced.findall(page.read_text())]
    assert {kind for kind, _ in found} <= {"sh", "python", "text"}
    return list(dict.fromkeys(code for kind, code in found if kind == language))


def programs(with_torch):
    own = [code for code in blocks("python") if not AGENT_PACKAGE.search(code)]
    return [code for code in own if ("import torch" in code) == with_torch]


def agent_program(package):
    """The tests in with_agents run these."""
    [code] = [code for code in blocks("python") if f"from {package} import" in code]
    return code


def shell_lines():
    lines = (line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines())
    bare = (re.sub(r"\s+#.*", "", line).removeprefix(".venv/bin/") for line in lines)
    return list(dict.fromkeys(bare))
