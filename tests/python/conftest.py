"""Fixtures for every test file."""

import functools
import os
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
import pytest

import abyssal
import checkpoints
import engines
import servers
import texts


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


@pytest.fixture(params=engines.INSTRUCTION_SETS)
def isa(request, monkeypatch):
    """Repeats a test on each instruction set."""
    if not engines.cpu_has(request.param):
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setenv("ABYSSAL_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def server():
    """Serves the demonstration model, with drafting on."""
    with servers.serving("demo", "--draft-tokens", 2) as running:
        yield running
