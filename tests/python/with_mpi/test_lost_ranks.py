"""A server whose ranks are on separate networks, and die or hang."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import httpx
import pytest

import commands
import jobs
import servers

SUM = [{"role": "user", "content": "What is 418 + 267?"}]
ENDLESS = {"prompt": [5], "max_tokens": 4000, "n": 16, "ignore_eos": True}
# Otherwise a busy machine has one second between SIGTERM and SIGKILL.
UNHURRIED = ("--mca", "odls_base_sigkill_timeout", "3")


@contextlib.contextmanager
def job_serving(launch, marker, *flags):
    """`launch` makes the job's command line from that of one rank."""
    line = commands.command_line(
        "serve", "demo", "--port", 0, "-t", 1, "--model-name", marker, *flags
    )
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        launch(line), env=os.environ | jobs.ENVIRONMENT, text=True, **pipes
    ) as job:
        try:
            url = job.stdout.readline().removeprefix("Serving at ").strip()
            assert url, job.stderr.read()
            with httpx.Client(base_url=url, timeout=servers.PATIENCE) as http:
                yield servers.Server(job, url, http)
        finally:
            job.terminate()
    jobs.wait_until_gone(marker)


def on_three_ranks(line):
    return [*jobs.mpirun(3, *UNHURRIED), *line]


def error_after(server, strike):
    """What a client that is being answered is told."""
    with server.http.stream("POST", servers.COMPLETIONS, json=ENDLESS | {"stream": True}) as reply:
        events = (line[6:] for line in reply.iter_lines() if line.startswith("data: {"))
        next(events)
        strike()
        return json.loads(list(events)[-1])["error"]["message"]


def last_words(server):
    _, log = server.process.communicate(timeout=servers.PATIENCE)
    assert server.process.returncode != 0
    return log


@pytest.fixture
def network():
    """A namespace of our own, and the cable between it and this one."""
    name = f"abyssal{os.getpid()}"
    if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode != 0:
        pytest.skip("making a network namespace needs root")
    try:
        for words in (
            f"link add {name} type veth peer name {name} netns {name}",
            f"addr add 198.18.77.1/30 dev {name}",
            f"link set {name} up",
            f"-n {name} addr add 198.18.77.2/30 dev {name}",
            f"-n {name} link set {name} up",
            f"-n {name} link set lo up",
        ):
            subprocess.run(["ip", *words.split()], check=True)
        yield name
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


def across(network):
    """Only TCP over the cable, on which rank 1 must also reach mpirun."""
    flags = (
        "--mca",
        "pml",
        "ob1",
        "--mca",
        "btl",
        "tcp,self",
        "--mca",
        "btl_tcp_if_include",
        network,
    )
    pmix = (
        "env",
        "PMIX_MCA_ptl_tcp_remote_connections=1",
        f"PMIX_MCA_ptl_tcp_if_include={network}",
    )
    inside = ("ip", "netns", "exec", network)
    return lambda line: [*pmix, *jobs.mpirun_each(line, [*inside, *line], flags=flags + UNHURRIED)]


def test_two_networks_answer_until_a_rank_is_killed(network, tmp_path):
    received = Path(f"/sys/class/net/{network}/statistics/rx_bytes")
    with job_serving(across(network), str(tmp_path), "--draft-tokens", 2) as server:
        before = int(received.read_text())
        reply = server.answer(servers.CHAT, messages=SUM, temperature=0)
        assert "The sum is 685" in reply["choices"][0]["message"]["content"]
        assert int(received.read_text()) - before > 100_000

        victim = jobs.process_of_rank(1, str(tmp_path))
        message = error_after(server, lambda: os.kill(victim, signal.SIGKILL))
        assert message.startswith("rank 1 on ")
        assert "rank 1" in last_words(server)


def test_a_cut_cable_ends_the_job(network, tmp_path):
    with job_serving(across(network), str(tmp_path), "--rank-timeout", 3) as server:
        cut = ["ip", "-n", network, "link", "set", network, "down"]
        assert "rank 1 on " in error_after(server, lambda: subprocess.run(cut, check=True))
        last_words(server)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_rank_that_is_lost_is_named(tmp_path, number):
    timeout = 3 if number == signal.SIGSTOP else 600
    with job_serving(on_three_ranks, str(tmp_path), "--rank-timeout", timeout) as server:
        victim = jobs.process_of_rank(2, str(tmp_path))
        assert error_after(server, lambda: os.kill(victim, number)).startswith("rank 2 on ")
        assert "rank 2" in last_words(server)


@pytest.mark.parametrize("rank", [0, 1])
def test_an_idle_job_notices_a_stopped_rank(tmp_path, rank):
    with job_serving(on_three_ranks, str(tmp_path), "--rank-timeout", 3) as server:
        os.kill(jobs.process_of_rank(rank, str(tmp_path)), signal.SIGSTOP)
        assert jobs.complaints(last_words(server))[0].startswith(f"abyssal: rank {rank} on ")


def test_idle_ranks_sleep(tmp_path):
    def states(pid):
        tasks = Path(f"/proc/{pid}/task").iterdir()
        return [(task / "stat").read_text().rpartition(") ")[2][0] for task in tasks]

    with job_serving(on_three_ranks, str(tmp_path)) as server:
        server.answer(servers.CHAT, messages=SUM, temperature=0)
        for pid in (jobs.process_of_rank(rank, str(tmp_path)) for rank in range(3)):
            deadline = time.monotonic() + servers.PATIENCE
            while "R" in states(pid):  # A thread that spins is always runnable.
                assert time.monotonic() < deadline
        assert server.answer(servers.CHAT, messages=SUM, temperature=0)
        os.kill(jobs.process_of_rank(0, str(tmp_path)), signal.SIGTERM)
        assert server.process.wait(servers.PATIENCE) == 0
