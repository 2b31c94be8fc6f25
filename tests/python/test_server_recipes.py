"""The commands that `serve` prints for coding agents."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

import examples
import servers
from abyssal._server.recipes import agent_commands

KEY = "a 'secret' $key"


@pytest.fixture
def paste(tmp_path):
    """Runs a line in a shell, where each agent only tells its arguments and its environment."""
    tell = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    for name in ("codex", "claude"):
        (tmp_path / name).write_text(f"#!{sys.executable} -S\n{tell}")
        (tmp_path / name).chmod(0o700)

    def run(line, **variables):
        variables["PATH"] = f"{tmp_path}:{os.defpath}"
        return json.loads(subprocess.check_output(line, shell=True, env=variables, cwd=tmp_path))

    return run


def test_the_lines_hold_the_servers_settings_and_never_its_key(paste):
    name = "-a b\"'$(touch c)\ntouch\x1b[2J\\é"
    plain = "-a_b____touch_c__touch__2J__"
    flags = (f"--model-name={name}", "--api-key", KEY, "--max-context", 256)
    with servers.serving("demo", *flags, logs="touch") as server:
        lines, card = server.recipes, server.openai(KEY).models.list().data[0]
    assert all(line.isprintable() and "secret" not in line for line in lines.values())

    arguments, _ = paste(lines["codex"])
    assert set(arguments[::2]) == {"-c"}
    settings = dict(each.split("=", 1) for each in arguments[1::2])
    provider = tomllib.loads(f"it = {settings['model_providers.abyssal']}")["it"]
    assert (provider["base_url"], provider["env_key"]) == (f"{server.url}/v1", "ABYSSAL_API_KEY")
    assert settings["model_context_window"] == str(card.max_model_len) == "256"

    arguments, variables = paste(lines["claude"], ABYSSAL_API_KEY=KEY)
    assert (arguments, variables["ANTHROPIC_BASE_URL"]) == ([], server.url)
    assert variables["ANTHROPIC_AUTH_TOKEN"] == KEY
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "256"
    assert variables["ANTHROPIC_MODEL"] == json.loads(settings["model"]) == plain
    with pytest.raises(subprocess.CalledProcessError):
        paste(lines["claude"])


@pytest.mark.parametrize(("host", "own"), [("0.0.0.0", "127.0.0.1"), ("[::]", "[::1]")])
def test_a_server_on_every_address_is_called_on_loopback(paste, host, own):
    lines = agent_commands(f"http://{host}:80", "a", 1, needs_key=False)
    assert paste(lines["Claude Code"])[1]["ANTHROPIC_BASE_URL"] == f"http://{own}:80"
    assert f'"http://{own}:80/v1"' in "".join(paste(lines["Codex"])[0])


def test_the_docs_show_the_lines():
    page = (examples.ROOT / "docs" / "agents.md").read_text()
    lines = agent_commands("http://127.0.0.1:8000", "NAME", 65536, needs_key=False)
    assert [line for line in lines.values() if line not in page] == []
