"""Fixtures for every test file."""

import functools
import os
from collections import Counter
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
import pytest

import abyssal
import checkpoints
import engines
import servers
import texts


def pytest_terminal_summary(terminalreporter):
    """Prints why tests were skipped, and appends each to ABYSSAL_SKIP_LOG for CI to judge."""
    if hasattr(terminalreporter.config, "workerinput"):
        return
    stats = terminalreporter.stats
    skips = [
        *((r.nodeid, r.longrepr[2].removeprefix("Skipped: ")) for r in stats.get("skipped", [])),
        *((r.nodeid, f"expected to fail: {r.wasxfail}") for r in stats.get("xfailed", [])),
    ]
    for reason, count in Counter(reason for _, reason in skips).most_common():
        terminalreporter.write_line(f"Skipped {count}: {reason}")
    if path := os.environ.get("ABYSSAL_SKIP_LOG"):
        with open(path, "a") as log:
            log.writelines(f"{test}\t{reason}\n" for test, reason in skips)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("deepseek-v3")` is the folder of that variant, which all tests share.

    For a folder to change, use `checkpoints.build(name).write(tmp_path)`.
    """

    @functools.cache
    def folder(name):
        return checkpoints.build(name).write(tmp_path_factory.mktemp(name))

    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A random model with a tokenizer and a chat template."""
    return texts.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(folder):
    return abyssal.LLM(folder)


@pytest.fixture(scope="session")
def published_data():
    """The folder of published configs, templates and vocabularies, which aren't ours to commit."""
    folder = os.environ.get("ABYSSAL_TEST_DATA")
    if not folder:
        pytest.skip("ABYSSAL_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def hub_model():
    """The name of a small trained model. A mirror of the hub may decline to serve it."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.model_info(name)
    except huggingface_hub.errors.HfHubHTTPError as error:
        if error.response.status_code != HTTPStatus.FORBIDDEN:
            raise
        pytest.skip(f"the hub refuses {name}")
    return name


def choose_isa(name, monkeypatch):
    if not engines.cpu_has(name):
        pytest.skip(f"this CPU lacks {name}")
    monkeypatch.setenv("ABYSSAL_ISA", name)
    return name


@pytest.fixture(params=engines.INSTRUCTION_SETS)
def isa(request, monkeypatch):
    """Repeats a test on each instruction set."""
    return choose_isa(request.param, monkeypatch)


@pytest.fixture(params=["scalar", "avx2", "avx512", "neon"])
def float_isa(request, monkeypatch):
    """Repeats a test that uses no integer kernel. Each other set has the floats of one of these."""
    return choose_isa(request.param, monkeypatch)


@pytest.fixture(scope="session")
def server():
    """Serves the demonstration model, with drafting on."""
    with servers.serving("demo", "--draft-tokens", 2) as running:
        yield running
