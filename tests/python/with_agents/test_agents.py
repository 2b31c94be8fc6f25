"""Real agents, started as the docs and `serve` say, each finish a tool loop with a scripted model.

$AGENTS_PYTHON is a Python that has the dependency group `agents`. With RECORD=1, the requests
replace the recordings that test_agent_recordings.py replays.
"""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

import agent_loops
import examples
import scripted
from agent_loops import ANSWER, FOLLOW_UP, LAST_ANSWER, QUESTION

KEY = "dummy key"
CONTEXT = 65536
PATIENCE = 600

# Each agent talks only to the test's server.
CODEX_CONFIG = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.apps = false
features.plugins = false
"""
QUIET = dict.fromkeys(
    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"), "1"
)
FIND_PROGRAMS = """
import claude_agent_sdk, codex_cli_bin
print(f"{codex_cli_bin.bundled_codex_path().parent}:{claude_agent_sdk.__path__[0]}/_bundled")
"""
# What follows each of the docs' programs: a second question, whose reply is streamed.
STREAMED = {
    "agents": f"""
async def go_on():
    again = Runner.run_streamed(agent, {FOLLOW_UP!r}, previous_response_id=result.last_response_id)
    async for _ in again.stream_events():
        pass
    print(again.final_output)
import asyncio; asyncio.get_event_loop().run_until_complete(go_on())
""",
    "pydantic_ai": f"""
print(agent.run_stream_sync({FOLLOW_UP!r}, message_history=result.all_messages()).get_output())
""",
}


@pytest.fixture(scope="module", params=scripted.FORMATS)
def stage(request, tmp_path_factory, published_data):
    folder, flags = tmp_path_factory.mktemp("stage"), ("--api-key", KEY, "--max-context", CONTEXT)
    keywords = {"data": published_data, "real_vocabulary": True}
    with scripted.staging(folder, request.param, *flags, **keywords) as running:
        yield running


@pytest.fixture(scope="module")
def programs():
    found = subprocess.check_output([os.environ["AGENTS_PYTHON"], "-c", FIND_PROGRAMS], text=True)
    return found.strip()


@pytest.fixture
def shell(tmp_path, programs):
    """Runs a line in an empty folder, with none of the user's settings or credentials."""
    (tmp_path / "work").mkdir()
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex" / "config.toml").write_text(CODEX_CONFIG)
    variables = {"HOME": str(tmp_path), "PATH": f"{programs}:{os.defpath}", "ABYSSAL_API_KEY": KEY}

    def run(line):
        result = subprocess.run(
            ["sh", "-c", line],
            cwd=tmp_path / "work",
            env=variables | QUIET,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    return run


def finish(stage, loop):
    agent_loops.check_turns(stage, loop)
    print(f"\n{loop}:", ", ".join(f"{cached} of {prompt}" for prompt, cached, _ in stage.counts()))
    # V4 reasons unasked, so its requests have the most in them.
    if os.environ.get("RECORD") and stage.format == "v4":
        agent_loops.record(loop, stage.requests())


def codex(stage, *words):
    return f"{stage.server.recipes['codex']} exec --skip-git-repo-check {shlex.join(words)}"


def claude(stage, *words):
    return f"{stage.server.recipes['claude']} --allowedTools=Bash -p {shlex.join(words)}"


def test_codex(stage, shell, tmp_path):
    stage.script(agent_loops.LOOPS["codex"])
    assert shell(codex(stage, QUESTION)) == ANSWER
    assert shell(codex(stage, "resume", "--last", FOLLOW_UP)) == LAST_ANSWER
    finish(stage, "codex")
    [session] = Path(tmp_path, ".codex", "sessions").rglob("*.jsonl")
    events = (json.loads(line)["payload"] for line in session.read_text().splitlines())
    windows = {each["model_context_window"] for each in events if "model_context_window" in each}
    assert windows == {CONTEXT * 95 // 100}


def test_codex_with_the_tools_of_a_model_that_it_knows(stage, shell, tmp_path):
    stage.script(agent_loops.LOOPS["codex-as-gpt"])
    assert shell(codex(stage, "-m", "gpt-5.5", "-s", "workspace-write", QUESTION)) == ANSWER
    assert (tmp_path / "work" / "word.txt").read_text() == "abyss\n"
    finish(stage, "codex-as-gpt")


def test_claude_code(stage, shell):
    stage.script(agent_loops.LOOPS["claude-code"])
    assert shell(claude(stage, QUESTION)) == ANSWER
    assert shell(claude(stage, "--continue", FOLLOW_UP)) == LAST_ANSWER
    finish(stage, "claude-code")
    assert f"/ {CONTEXT / 1000:.1f}k" in shell(claude(stage, "/context"))


@pytest.mark.parametrize(
    ("loop", "package"), [("openai-agents", "agents"), ("pydantic-ai", "pydantic_ai")]
)
def test_a_library(stage, shell, loop, package):
    stage.script(agent_loops.LOOPS[loop])
    program = examples.agent_program(package).replace(":8000", f":{stage.server.port}")
    program = program.replace('api_key="any"', f"api_key={KEY!r}") + STREAMED[package]
    output = shell(shlex.join([os.environ["AGENTS_PYTHON"], "-c", program]))
    assert output.splitlines() == [ANSWER, LAST_ANSWER]
    finish(stage, loop)
