"""Runs `abyssal serve` as a user would, and talks to it."""

import contextlib
import functools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import anthropic
import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

import commands

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
RESPONSES = "/v1/responses"
PATIENCE = 60  # In seconds. Only a failing test waits this long.

_USUAL_LINE = re.compile(r"[-\d]+ [:\d]+ (.* has a context of .*|\w+ \S+( \w+=\S+)+)")

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    http: httpx.Client
    log_file: IO[str] | None = None

    @property
    def port(self):
        return httpx.URL(self.url).port

    @functools.cached_property
    def recipes(self):
        """The commands that it printed, by their program."""
        lines = [self.process.stdout.readline().strip() for _ in range(7)]
        return {"codex": lines[3], "claude": lines[6]}

    def log(self):
        return os.pread(self.log_file.fileno(), 1 << 24, 0).decode()

    def wait_for_log(self, text, count=1):
        deadline = time.monotonic() + PATIENCE
        while self.log().count(text) < count:
            assert time.monotonic() < deadline, self.log()[-1000:]
            time.sleep(0.005)

    def openai(self, key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def anthropic(self, key="unused"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body))

    def answer(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        """The data of each server-sent event."""
        response = self.post(path, stream=True, **body)
        assert response.status_code == 200, response.text
        lines = response.text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    def refusal(self, path, status=400, **body):
        return error_message(self.post(path, **body), status)

    def send(self, path, **body):
        """A connection with a request on it whose reply has not been read."""
        content = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"abyssal_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for(self, name, value, **labels):
        deadline = time.monotonic() + PATIENCE
        while self.metric(name, **labels) != value:
            assert time.monotonic() < deadline, f"{name} {labels} never became {value}"
            time.sleep(0.005)

    def wait_until_idle(self):
        self.wait_for("places", 0, state="taken")
        self.wait_for("sequences", 0)
        self.wait_for("pages", 0, state="used")


@contextlib.contextmanager
def serving(*arguments, prelude=None, logs=None):
    """The server must end cleanly, and have logged no failure but one that mentions `logs`.

    `prelude` is Python for its process to run first, such as to shorten a deadline.
    """
    line = commands.command_line("serve", "--port", 0, "--threads", 1, *arguments)
    if prelude:
        start = "from abyssal._cli.main import main; raise SystemExit(main())"
        line = [sys.executable, "-c", f"{prelude}\n{start}", *line[3:]]
    environment = os.environ | commands.OFFLINE
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(
            line, stdout=subprocess.PIPE, stderr=log, env=environment, text=True
        ) as process,
    ):
        try:
            url = process.stdout.readline().removeprefix("Serving at ").strip()
            if url:
                with httpx.Client(base_url=url, timeout=PATIENCE) as http:
                    yield Server(process, url, http, log)
            process.terminate()
            status = process.wait(PATIENCE)
        finally:
            process.kill()
        log.seek(0)
        unusual = [each for each in unusual_lines(log.read()) if not (logs and logs in each)]
        assert (status, unusual) == (0, []), (status, unusual)


def listening_addresses(pid):
    process = Path(f"/proc/{pid}")
    own = set()
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    return [
        fields[1]
        for table in (process / "net").glob("[tu][cd]p*")
        for fields in map(str.split, table.read_text().splitlines()[1:])
        if f"socket:[{fields[9]}]" in own and fields[3] != "01"  # That is a connection.
    ]


def unusual_lines(log):
    return [line for line in log.splitlines() if not _USUAL_LINE.fullmatch(line)]


def error_message(response, status=400):
    """The message of a refusal, which must be in the shape of the route's API."""
    assert response.status_code == status, response.text
    body = response.json()
    if response.url.path.startswith(MESSAGES):
        assert body.keys() == {"type", "error"}
        assert body["error"].keys() == {"type", "message"}
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]["message"]
