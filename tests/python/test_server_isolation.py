"""No client learns of another's text, or holds another up."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import commands
import servers
from abyssal._server import admission, bodies
from abyssal._server.errors import ApiError
from abyssal._server.visit import Visit
from servers import CHAT, COMPLETIONS, MESSAGES, error_message
from texts import user

HELLO = {"messages": [user("Hello")], "max_tokens": 1}
STORY = "The door code is 4821. " + "The cat waits. " * 40
IMPATIENT = """
from abyssal._server import connections
connections.PATIENCE_SECONDS = 1
connections._IDLE_CONNECTIONS = 8
"""


def cached_tokens(server, path, key=None, **fields):
    body = {"messages": [user(STORY)], "prompt": STORY, "max_tokens": 1} | fields
    usage = server.http.post(path, json=body, headers={"x-api-key": key or ""}).json()["usage"]
    return usage.get("prompt_tokens_details", {}).get("cached_tokens") or usage.get(
        "cache_read_input_tokens", 0
    )


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES])
def test_a_salt_keeps_caches_apart(server, path):
    counts = [cached_tokens(server, path, cache_salt=path + salt) for salt in "aba"]
    assert [count > 0 for count in counts] == [False, False, True]


def test_keys_share_no_cache_and_the_log_has_no_text(tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfsecond\r\n\r\nthird\r\n")
    with servers.serving(
        "demo", "--api-key", "first", "--api-key-file", tmp_path / "keys"
    ) as server:
        counts = [cached_tokens(server, CHAT, key) for key in ("first", "second", "third", "first")]
        assert [count > 0 for count in counts] == [False, False, False, True]
        assert cached_tokens(server, CHAT, "second", cache_salt="1:") == 0
        wrong = {"tool_choice": "4821", "messages": [user(STORY)]}
        headers = {"x-api-key": "third", "host": "any.example"}
        assert "4821" in error_message(server.http.post(CHAT, json=wrong, headers=headers))
        server.http.get("/a%0Ab%1B?key=second")
        server.wait_for_log("GET /a%0Ab%1B status=401 outcome=invalid_api_key")
        log = server.log()
    assert f"POST {CHAT} status=200 outcome=length key=1 prompt=" in log
    assert f"cached={counts[-1]} generated=1 first_token=" in log
    assert "status=400 outcome=bad_request key=3" in log
    assert not any(secret in log for secret in ("code is", "'4821'", "second", "third"))


def test_no_key_where_one_was_meant_is_refused(tmp_path):
    (tmp_path / "keys").write_text("\n")
    unset = commands.OFFLINE | {"ABYSSAL_API_KEY": ""}
    assert "ABYSSAL_API_KEY" in commands.refusal_of("serve", "demo", status=2, env=unset)
    assert "keys" in commands.refusal_of("serve", "--api-key-file", tmp_path / "keys", status=2)


@pytest.fixture(scope="module")
def impatient(folder):
    flags = ("--allow-host", "llm.example", "--max-sequences", 8, "--max-queue", 0)
    with servers.serving(folder, *flags, prelude=IMPATIENT) as server:
        yield server


def test_without_a_key_only_its_own_names_are_answered(impatient):
    def status(host):
        return impatient.http.get("/v1/models/", headers={"host": host}).status_code

    own = ["localhost:80", "LOCALHOST.", "[::1]:8000", "10.0.0.7", "a.localhost", "llm.example:443"]
    foreign = ["site.example", "localhost.example", "127.0.0.1.example:80", "a@localhost", "llm"]
    assert [*map(status, own + foreign)] == [200] * len(own) + [403] * len(foreign)


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), servers.PATIENCE)
    connection.sendall(sent)
    return connection


def head(length):
    return b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length


def test_silent_connections_are_closed_and_keep_nobody_out(impatient):
    with contextlib.ExitStack() as stack:
        openings = [b"", b"POST / HT", head(9) + b"{"] * 15
        silent = [stack.enter_context(connect(impatient, each)) for each in openings]
        with impatient.send(CHAT, **HELLO) as newcomer:
            assert newcomer.recv(12) == b"HTTP/1.1 200"
        for connection in silent:
            with contextlib.suppress(ConnectionResetError):
                assert connection.recv(12) in (b"", b"HTTP/1.1 408")


def test_a_body_that_trickles_is_refused(impatient):
    with connect(impatient, head(9999)) as connection:
        connection.settimeout(0.1)
        for _ in range(600):
            connection.sendall(b" ")
            with contextlib.suppress(TimeoutError):
                assert connection.recv(12) == b"HTTP/1.1 408"
                return
    pytest.fail("it was never refused")


UNREAD = HELLO | {
    "n": 4,
    "max_tokens": 300,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 20,
}


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_does_not_read_is_dropped(impatient, stream):
    before = impatient.log().count("outcome=disconnected")
    with impatient.send(CHAT, **UNREAD, stream=stream):
        impatient.wait_for_log("outcome=disconnected", before + 1)


def test_a_client_that_does_not_read_holds_no_place(server):
    with server.send(CHAT, **UNREAD, stream=True) as connection:
        connection.recv(1)
        server.wait_until_idle()
        tail = b""
        while b"[DONE]" not in tail:  # So it was not freed by being dropped.
            chunk = connection.recv(1 << 16)
            assert chunk
            tail = tail[-9:] + chunk


def test_large_bodies_share_a_bound_and_slow_ones_give_way():
    room, large = admission.Admission(1), admission.LARGE_BODY + 1
    for _ in range(2):  # All that was counted is given back.
        early, late = Visit(), Visit()
        with room.body(early) as first, room.body(late) as second, room.body(Visit()) as ordinary:
            early.started = math.inf
            first(admission.BODY_BYTES // 2)
            with pytest.raises(ApiError, match="too many large"):
                second(large)
            ordinary(admission.LARGE_BODY)
            early.started = -math.inf
            second(large)
            with pytest.raises(ApiError, match="too slowly"):
                asyncio.run(early.interruptible().__aenter__())


def test_a_hang_up_is_noticed_behind_more_input(server):
    with server.send(COMPLETIONS, prompt="a", ignore_eos=True, n=128, temperature=2) as connection:
        server.wait_for("sequences", 128)
        connection.sendall(b"GET /health HTTP/1.1\r\n")
        gone = server.log().count(f"{COMPLETIONS} outcome=disconnected")
    server.wait_for_log(f"{COMPLETIONS} outcome=disconnected", gone + 1)


def test_a_broken_chunk_is_refused_quietly(impatient):
    chunked = b"POST /a HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"
    with connect(impatient, chunked) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"
    impatient.answer(CHAT, **HELLO)
    assert not servers.unusual_lines(impatient.log())


@pytest.mark.parametrize(("item", "limit"), [([], bodies.MAX_STRUCTURES), (0, bodies.MAX_VALUES)])
def test_a_body_of_too_many_values(server, item, limit):
    assert "too many values" in server.refusal(CHAT, **HELLO, unknown=[item] * limit)
    server.answer(CHAT, **HELLO, unknown='\\"[{,' * limit)


def test_a_huge_text_is_not_counted_to_its_end(server):
    counting = f"{MESSAGES}/count_tokens"
    assert "at least" in server.refusal(counting, messages=[user("ab c" * 2_000_000)])


def test_a_template_process_that_died_is_replaced(impatient):
    impatient.answer(CHAT, **HELLO)
    tasks = Path(f"/proc/{impatient.process.pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    assert children
    for child in children:
        os.kill(child, signal.SIGKILL)
    impatient.answer(CHAT, **HELLO)


BLOCKING_GRAMMARS = """
import sys, time
from pathlib import Path
from abyssal._chat import guide

def wait_while(name):
    while Path(sys.argv[-1], name).exists():
        time.sleep(0.01)

def slowly(self, compile=guide.Guide.compile):
    if self.size > 1000:
        print("compiling", file=sys.stderr, flush=True)
        wait_while("compile")
    compile(self)
    self.is_slow = True

def follower(self, usual=guide.Guide.follower):
    allowed = usual(self)
    return lambda latest: (latest is None or wait_while("mask"), allowed(latest))[1]

guide.Guide.compile, guide.Guide.follower = slowly, follower
"""


def test_a_slow_grammar_holds_up_nobody(tmp_path):
    def held_to(padding):
        schema = {"enum": ["a long answer"], "description": "x" * padding}
        return {"messages": [user("Hi")], "reasoning_effort": "none", "guided_json": schema}

    for name in ("compile", "mask"):
        (tmp_path / name).touch()
    flags = ("demo", "--model-name", tmp_path)
    with (
        servers.serving(*flags, prelude=BLOCKING_GRAMMARS, logs="compiling") as server,
        ThreadPoolExecutor(1) as pool,
    ):
        with contextlib.ExitStack() as heavy:
            for _ in range(8):
                heavy.enter_context(server.send(CHAT, **held_to(200_000)))
            server.wait_for("places", 8, state="taken")
            server.wait_for_log("compiling")
            server.answer(CHAT, **held_to(0), max_tokens=1)
        server.wait_until_idle()
        (tmp_path / "compile").unlink()

        with server.send(COMPLETIONS, prompt="a", ignore_eos=True, n=100):
            server.wait_for("sequences", 100)
            slow = pool.submit(server.answer, CHAT, **held_to(0))
            server.wait_for("sequences", 101)
            server.answer(CHAT, **HELLO | {"max_tokens": 5})
            assert not slow.done()
            (tmp_path / "mask").unlink()
            assert slow.result()["choices"][0]["message"]["content"].strip() == '"a long answer"'
        assert server.log().count("compiling") == 1  # The clients of the others had left.


def test_a_log_that_nobody_reads_stalls_nothing():
    line = commands.command_line("serve", "demo", "--port", 0, "--threads", 1)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            port = int(process.stdout.readline().rpartition(b":")[2])
            with socket.create_connection(("127.0.0.1", port), servers.PATIENCE) as connection:
                for _ in range(500):  # Over the 64 KiB that a pipe holds.
                    connection.sendall(
                        b"GET /%s HTTP/1.1\r\nHost: localhost\r\n\r\n" % (b"%20" * 60)
                    )
                    while not connection.recv(9999).endswith(b"}"):
                        pass
            process.terminate()
            assert process.wait(servers.PATIENCE) == 0
        finally:
            process.kill()
