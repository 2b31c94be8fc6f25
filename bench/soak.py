"""Loads `abyssal serve`, under a memory cap, with clients that hang up, stall or send nonsense.

The status is 1 after any 5xx or wrong answer, if /health is slow, if a page stays in use, or if
memory has grown.
"""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from http.client import HTTPConnection
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

import nuisances
import programs

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WRONG_VALUES: tuple[object, ...] = (None, -1, 2**70, 1e308, "", "深", [], [[]], {}, True)
MOST_GROWTH = 0.03  # From the second quarter of the run to the last.
SLOWEST_HEALTH = 1.0  # In seconds.
MEMORY_CAP = 2 << 30  # On all writable memory, the unused parts of stacks too.
NUISANCES = [nuisances.stalled] * 2 + [nuisances.silent] * 50 + [nuisances.oversized] * 2
# A cache this small has to preempt, and to drop what it has kept.
SERVER = (*programs.ABYSSAL, "serve", "demo", "--max-context", 2048, "--threads", 1)

Body = dict[str, Any]


def draw_request(chance: random.Random) -> tuple[str, Body]:
    story = f"The {chance.choice(('cat', 'dog', 'bird'))} waits. " * chance.choice((0, 20, 90))
    question = f"{story}What is the weather in {chance.choice(('Oslo', 'Lima'))}?"
    body: Body = {"max_tokens": chance.randint(1, 150), "stream": chance.random() < 0.5}
    body["temperature"] = chance.choice((0, 1))
    path = chance.choice((CHAT, CHAT, COMPLETIONS, MESSAGES))
    if path == COMPLETIONS:
        return path, body | {"prompt": question, "echo": chance.random() < 0.3, "logprobs": 2}
    body["messages"] = [{"role": "user", "content": question}]
    if path == MESSAGES:
        return path, body | {"tools": [{"name": "get_weather", "input_schema": CITY}]}
    schema = {"type": "integer", "minimum": 0, "maximum": chance.randrange(10**6)}
    extras: list[Body] = [
        {"n": 3, "stop": "e"},
        {"tools": [{"name": "get_weather", "parameters": CITY}], "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"ignore_eos": True},
    ]
    return path, body | chance.choice(extras)


def spoil(chance: random.Random, body: Body) -> str:
    if chance.random() < 0.3:
        return json.dumps(body)[: chance.randrange(40)] + "[" * chance.choice((0, 50_000))
    field = chance.choice([name for name in body if name != "max_tokens"])
    return json.dumps(body | {field: chance.choice(WRONG_VALUES)})


async def act(http: httpx.AsyncClient, chance: random.Random) -> str:
    """One request, and how it ended."""
    if chance.random() < 0.1:  # Among it all, one whose answer is known.
        number = chance.randrange(200, 800, 25)
        question = [{"role": "user", "content": f"{number} + 111"}]
        reply = await http.post(CHAT, json={"messages": question})
        return "right" if f"The sum is {number + 111}." in reply.text else "wrong"
    path, body = draw_request(chance)
    content = spoil(chance, body) if chance.random() < 0.25 else json.dumps(body)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(chance.expovariate(1) if chance.random() < 0.4 else None):
            reply = await http.post(path, content=content)
            has_failed = '"server_error"' in reply.text or '"api_error"' in reply.text
            return "500" if has_failed else str(reply.status_code)
    return "hung up"


async def read_metrics(http: httpx.AsyncClient) -> Counter[str]:
    """By name and label, over all routes."""
    values: Counter[str] = Counter()
    for family in text_string_to_metric_families((await http.get("/metrics")).text):
        for sample in family.samples:
            labels = [value for label, value in sample.labels.items() if label != "route"]
            values[" ".join([sample.name.removeprefix("abyssal_"), *labels])] += int(sample.value)
    return values


def slowest_health(port: int, deadline: float) -> float:
    """Each time on a new connection, as a supervisor asks."""
    slowest = 0.0
    while (started := time.monotonic()) < deadline:
        with contextlib.closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/health")
            connection.getresponse().read()
        slowest = max(slowest, time.monotonic() - started)
        time.sleep(0.1)
    return slowest


async def soak(port: int, clients: int, seconds: float) -> list[str]:
    """What went wrong."""
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + seconds

    def connect() -> httpx.AsyncClient:
        return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    async def client(seed: int) -> None:
        chance = random.Random(seed)
        async with connect() as http:
            while time.monotonic() < deadline:
                outcome = await act(http, chance)
                outcomes[outcome] += 1

    async def nuisance(seed: int, act: Callable[[int, random.Random], Awaitable[str]]) -> None:
        chance = random.Random(seed)
        while time.monotonic() < deadline:
            outcome = await act(port, chance)
            outcomes[outcome] += 1

    async with connect() as http:
        health = asyncio.create_task(asyncio.to_thread(slowest_health, port, deadline))
        others = (nuisance(*each) for each in enumerate(NUISANCES))
        running = asyncio.gather(*map(client, range(clients)), *others)
        resident = []
        while time.monotonic() < deadline:
            await asyncio.sleep(seconds / 100)
            resident.append((await read_metrics(http))["process_resident_memory_bytes"] / 2**20)
        await running
        await asyncio.sleep(1)
        end = await read_metrics(http)

    part = len(resident) // 4
    quarters = [statistics.median(resident[at * part : (at + 1) * part]) for at in range(4)]
    print("requests:", dict(outcomes))
    print("resident MiB by quarter:", *(f"{size:.1f}" for size in quarters))
    print(f"peak {max(resident):.1f} MiB; slowest /health {await health:.3f} s")
    shown = ("pages", "places", "preemptions_total", "tokens_total", "responses_total")
    print("at the end:", {name: value for name, value in end.items() if name.startswith(shown)})
    faults = {
        "a 5xx": any(name.startswith(("5", "responses_total 5")) for name in [*outcomes, *end]),
        "a wrong answer": outcomes["wrong"] > 0,
        "a slow /health": health.result() > SLOWEST_HEALTH,
        "a client left waiting": any(name.endswith("ignored") for name in outcomes),
        "pages or places in use": end["pages used"] + end["places taken"] > 0,
        "growing memory": quarters[3] > quarters[1] * (1 + MOST_GROWTH),
    }
    return [name for name, happened in faults.items() if happened]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--minutes", type=float, default=30)
    arguments = parser.parse_args()
    with programs.serving("prlimit", f"--data={MEMORY_CAP}", *SERVER) as port:
        faults = asyncio.run(soak(port, arguments.clients, 60 * arguments.minutes))
    if faults:
        raise SystemExit(f"the soak ended with {', '.join(faults)}")


if __name__ == "__main__":
    main()
