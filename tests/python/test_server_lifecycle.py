"""Who may connect, what happens when they leave, and how the server itself ends."""

import contextlib
import os
import re
import socket
from pathlib import Path

import anthropic
import numpy as np
import openai
import pytest

import checkpoints
import commands
import servers
from servers import CHAT, COMPLETIONS, MESSAGES, error_message
from tensors import encode
from texts import user

HELLO = {"model": "m", "messages": [user("Hello")], "max_tokens": 2}
CONTEXT = 2**18
# Either would take the model below many minutes.
ENDLESS = {"prompt": [5], "ignore_eos": True}
LONG_PROMPT = {"prompt": [5] * (CONTEXT - 1000)}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    model = checkpoints.build("deepseek-v3", max_position_embeddings=CONTEXT)
    return model.write(tmp_path_factory.mktemp("long"))


@pytest.fixture(scope="module")
def narrow(long_model):
    """Runs two sequences, and lets one more wait."""
    limits = ["--max-sequences", 2, "--max-queue", 1, "--prefill-chunk", 64]
    with servers.serving(long_model, *limits) as server:
        yield server


def read_until(connection, wanted):
    received = b""
    while wanted not in received:
        chunk = connection.recv(65536)
        assert chunk, received[-300:]
        received = received[-1000:] + chunk
    return received


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("work", [ENDLESS, LONG_PROMPT], ids=["decode", "prefill"])
def test_hanging_up_ends_the_work(narrow, work, stream):
    with narrow.send(COMPLETIONS, stream=stream, **work):
        narrow.wait_for("sequences", 1, state="running")
        assert narrow.metric("pages", state="used") > 0
    narrow.wait_until_idle()


def test_a_full_queue_refuses_until_someone_in_it_hangs_up(narrow):
    with narrow.send(COMPLETIONS, n=2, **ENDLESS):
        narrow.wait_for("sequences", 2, state="running")
        assert "queue is full" in narrow.refusal(COMPLETIONS, 429, n=2, **ENDLESS)
        with narrow.send(COMPLETIONS, **ENDLESS):
            narrow.wait_for("sequences", 1, state="waiting")
            with narrow.openai() as client, pytest.raises(openai.RateLimitError):
                client.completions.create(model="m", prompt=[5])
            with narrow.anthropic() as client, pytest.raises(anthropic.RateLimitError):
                client.messages.create(**HELLO)
            assert narrow.http.get("/health").status_code == 200
        narrow.wait_for("sequences", 0, state="waiting")
        assert narrow.metric("sequences", state="running") == 2
    narrow.wait_until_idle()
    assert "more than the 3" in narrow.refusal(COMPLETIONS, n=4, **ENDLESS)


def test_hanging_up_inside_the_body(narrow):
    with socket.create_connection(("127.0.0.1", narrow.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{"
        )
        narrow.wait_for("places", 1, state="taken")
    narrow.wait_until_idle()


def test_a_long_prompt_keeps_its_stream_alive_and_stalls_no_other(narrow):
    with narrow.send(COMPLETIONS, stream=True, **LONG_PROMPT) as connection:
        assert b"data:" not in read_until(connection, b": keep-alive\n\n")
        reply = narrow.answer(COMPLETIONS, max_tokens=3, **ENDLESS)
        assert reply["usage"]["completion_tokens"] == 3
        assert b"data:" not in read_until(connection, b": keep-alive\n\n")
    narrow.wait_until_idle()


def test_sigterm_lets_open_requests_finish(long_model):
    with (
        servers.serving(long_model, "--drain-seconds", 3600) as server,
        server.send(COMPLETIONS, stream=True, max_tokens=3000, **ENDLESS) as connection,
    ):
        read_until(connection, b"data:")
        server.process.terminate()
        assert b'"finish_reason":"length"' in read_until(connection, b"[DONE]")
        server.process.wait(servers.PATIENCE)


def test_what_outlasts_the_drain_gets_an_error(long_model):
    with (
        servers.serving(long_model, "--drain-seconds", 0) as server,
        server.send(COMPLETIONS, stream=True, **ENDLESS) as streamed,
        server.send(COMPLETIONS, **ENDLESS) as plain,
    ):
        server.wait_for("sequences", 2, state="running")
        server.process.terminate()
        read_until(streamed, b"the server is shutting down")
        assert read_until(plain, b"shutting down").startswith(b"HTTP/1.1 503")
        server.process.wait(servers.PATIENCE)


def test_a_default_start_listens_only_on_loopback(server):
    process = Path(f"/proc/{server.process.pid}")
    own = set()
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    listening = [
        fields[1]
        for table in (process / "net").glob("[tu][cd]p*")
        for fields in map(str.split, table.read_text().splitlines()[1:])
        if f"socket:[{fields[9]}]" in own and fields[3] != "01"  # That is a connection.
    ]
    assert listening == [f"0100007F:{server.port:04X}"]


def test_an_api_key_and_a_foreign_origin():
    site = "https://chat.example"
    with servers.serving("demo", "--api-key", "secret", "--allow-origin", site) as server:
        with server.openai("secret") as client:
            assert client.chat.completions.create(**HELLO).choices
        with server.anthropic("secret") as client:
            assert client.messages.create(**HELLO).content
        with server.openai("secre") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert "API key" in server.refusal(MESSAGES, 401, **HELLO)
        error_message(server.http.get("/metrics", headers={"x-api-key": b"\xff"}), 401)
        assert server.http.get("/health").status_code == 200

        for origin in (site, "http://localhost:3000"):
            asking = {"origin": origin, "access-control-request-method": "POST"}
            response = server.http.options(CHAT, headers=asking)
            assert response.headers["access-control-allow-origin"] == origin
        foreign = {"origin": "http://localhost.example", "x-api-key": "secret"}
        assert "--allow-origin" in error_message(server.http.post(CHAT, headers=foreign), 403)


def test_a_port_in_use(server):
    assert "already in use" in commands.refusal_of("serve", "demo", "--port", server.port)


def test_logits_that_are_not_finite_fail_only_their_request(tmp_path):
    model = checkpoints.build("deepseek-v3")
    embeddings = model.tensors["model.embed_tokens.weight"].floats().copy()
    embeddings[9] = np.nan
    model.tensors["model.embed_tokens.weight"] = encode(embeddings, "F32")
    with servers.serving(model.write(tmp_path)) as server:
        assert "NaN" in server.refusal(COMPLETIONS, 500, prompt=[5, 9])
        assert "NaN" in server.events(COMPLETIONS, prompt=[5, 9])[-1]["error"]["message"]
        server.answer(COMPLETIONS, prompt=[5, 6], max_tokens=1)
        server.wait_until_idle()


def test_a_converted_model_is_in_memory_before_the_server_is_ready(checkpoint, tmp_path):
    commands.output_of("convert", checkpoint("deepseek-v3"), tmp_path / "q8", "--weights", "q8")
    with servers.serving(tmp_path / "q8") as server:
        maps = Path(f"/proc/{server.process.pid}/smaps").read_text()
    sizes = re.findall(rf"{tmp_path}/q8/\S+\nSize: +(\d+) kB.*?\nRss: +(\d+) kB", maps, re.DOTALL)
    assert sizes
    assert all(int(resident) >= 0.95 * int(size) for size, resident in sizes)
