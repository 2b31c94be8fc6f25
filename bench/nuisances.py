"""Clients that stall, stay silent or send far too much. Each says how it was treated."""

import asyncio
import contextlib
import functools
import json
import random
import socket
from collections.abc import AsyncIterator

CHAT = "/v1/chat/completions"
PATIENCE = 90  # In seconds, by when the server must have closed any of them.

_HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}


async def stalled(port: int, chance: random.Random) -> str:
    """Asks for megabytes, and reads none until long after."""
    fields = {"n": 4, "max_tokens": 700, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    body = json.dumps(_HELLO | fields | {"stream": chance.random() < 0.5}).encode()
    async with _connection(port) as link:
        await asyncio.get_running_loop().sock_sendall(link, _head(CHAT, len(body)) + body)
        await asyncio.sleep(PATIENCE)
        return f"stalled: {await _status(link)}"


async def silent(port: int, chance: random.Random) -> str:
    """Sends nothing, half of its headers, or half of its body."""
    async with _connection(port) as link:
        opening = chance.choice((b"", b"POST /v1/chat", _head(CHAT, 100) + b"{"))
        await asyncio.get_running_loop().sock_sendall(link, opening)
        return f"silent: {await _status(link)}"


async def oversized(port: int, chance: random.Random) -> str:
    await asyncio.sleep(chance.uniform(0, 20))
    path, body = chance.choice(_oversized_requests())
    async with _connection(port) as link:
        await asyncio.get_running_loop().sock_sendall(link, _head(path, len(body)) + body)
        return f"oversized: {await _status(link)}"


@functools.cache
def _oversized_requests() -> list[tuple[str, bytes]]:
    long = {"messages": [{"role": "user", "content": "ab c" * 2_000_000}]}
    optional = {f"p{index}": {"type": "integer"} for index in range(2000)}
    bodies = [
        (CHAT, _HELLO | {"padding": " " * (17 << 20)}),
        (CHAT, _HELLO | {"chat_template_kwargs": {"x": [[]] * 3_000_000}}),
        (CHAT, _HELLO | {"json_schema": {"properties": optional}, "reasoning_effort": "none"}),
        (CHAT, _HELLO | long),
        ("/v1/messages/count_tokens", long),
    ]
    return [(path, json.dumps(body).encode()) for path, body in bodies]


def _head(path: str, length: int) -> bytes:
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


@contextlib.asynccontextmanager
async def _connection(port: int) -> AsyncIterator[socket.socket]:
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.setblocking(False)
        await asyncio.get_running_loop().sock_connect(link, ("127.0.0.1", port))
        yield link


async def _status(link: socket.socket) -> str:
    try:
        async with asyncio.timeout(PATIENCE):
            line = await asyncio.get_running_loop().sock_recv(link, 12)
    except ConnectionResetError:
        line = b""
    except TimeoutError:
        return "ignored"
    return line[9:].decode() or "closed"
