"""Who may connect, what happens when they leave, and how the server itself ends."""

import os
import re
import signal
import socket
import time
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
            narrow.wait_for("sequences", 3)
            with narrow.openai() as client, pytest.raises(openai.RateLimitError):
                client.completions.create(model="m", prompt=[5])
            with narrow.anthropic() as client, pytest.raises(anthropic.RateLimitError):
                client.messages.create(**HELLO)
            assert narrow.http.get("/health").status_code == 200
        narrow.wait_for("sequences", 0, state="waiting")
        narrow.wait_for("sequences", 2, state="running")
    narrow.wait_until_idle()
    assert "more than the 3" in narrow.refusal(COMPLETIONS, n=4, **ENDLESS)


def test_hanging_up_inside_the_body(narrow):
    with socket.create_connection(("127.0.0.1", narrow.port)) as connection:
        connection.sendall(
            b"POST /detokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
        )
    narrow.wait_for_log("POST /detokenize outcome=disconnected")
    narrow.wait_until_idle()


def test_many_choices_leave_room_for_another_client(long_model):
    with servers.serving(long_model, "--max-sequences", 2) as server:
        fields = {"prompt": [5], "max_tokens": 150, "temperature": 1, "seed": 1, "n": 3}
        alone = server.answer(COMPLETIONS, return_token_ids=True, **fields)["choices"]
        with server.send(COMPLETIONS, n=100, **ENDLESS):
            server.wait_for("sequences", 98, state="waiting")
            assert server.answer(COMPLETIONS, return_token_ids=True, **fields)["choices"] == alone
        server.wait_until_idle()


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


def test_a_second_ctrl_c_ends_every_request_at_whatever_stage(long_model):
    with (
        servers.serving(long_model, "--drain-seconds", 3600) as server,
        socket.create_connection(("127.0.0.1", server.port), servers.PATIENCE) as half_sent,
    ):
        half_sent.sendall(b"POST /tokenize HTTP/1.1\r\nHost: [::1]\r\nContent-Length: 9\r\n\r\n{")
        with server.send(COMPLETIONS, **ENDLESS) as running:
            server.wait_for("sequences", 1, state="running")
            while server.process.poll() is None:  # They come at every stage of the ending too.
                server.process.send_signal(signal.SIGINT)
                time.sleep(0.002)
            for connection in (running, half_sent):
                assert read_until(connection, b"shutting down").startswith(b"HTTP/1.1 503")


def test_a_default_start_listens_only_on_loopback(server):
    assert servers.listening_addresses(server.process.pid) == [f"0100007F:{server.port:04X}"]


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
        assert server.http.get("/health").status_code == 200
        server.answer(COMPLETIONS, prompt=[5, 6], max_tokens=1)
        server.wait_until_idle()


def test_health_fails_when_every_request_would(tmp_path):
    model = checkpoints.build("deepseek-v3")
    norm = model.tensors["model.norm.weight"].floats()
    model.tensors["model.norm.weight"] = encode(norm * np.nan, "F32")
    with servers.serving(model.write(tmp_path)) as server:
        server.refusal(COMPLETIONS, 500, prompt=[5])
        answers = (server.http.get("/health") for _ in range(100))  # Each waits for a trial.
        assert "NaN" in error_message(next(each for each in answers if each.is_error), 503)


def test_health_fails_once_the_models_file_has_changed(checkpoint, tmp_path):
    commands.output_of("convert", checkpoint("deepseek-v3"), tmp_path / "q8", "--weights", "q8")
    with servers.serving(tmp_path / "q8", logs="model.abyssal") as server:
        os.truncate(tmp_path / "q8" / "model.abyssal", 4096)
        for response in (server.http.get("/health"), server.post(COMPLETIONS, prompt=[5])):
            assert error_message(response, 503).startswith("'q8/model.abyssal")
        server.wait_for_log(str(tmp_path))


def test_a_converted_model_is_in_memory_before_the_server_is_ready(checkpoint, tmp_path):
    commands.output_of("convert", checkpoint("deepseek-v3"), tmp_path / "q8", "--weights", "q8")

    def is_resident():
        with servers.serving(tmp_path / "q8") as server:
            maps = Path(f"/proc/{server.process.pid}/smaps").read_text()
        pattern = rf"{tmp_path}/q8/\S+\nSize: +(\d+) kB.*?\nRss: +(\d+) kB"
        sizes = re.findall(pattern, maps, re.DOTALL)
        assert sizes
        return all(int(resident) >= 0.95 * int(size) for size, resident in sizes)

    # A kernel with proactive reclaim may take pages back at any moment, but not at every start.
    assert any(is_resident() for _ in range(4))
