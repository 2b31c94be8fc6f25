"""A process that has used an engine can always fork, and end."""

import subprocess
import sys

import pytest

START = """
import os, sys, threading, time
import abyssal
llm = abyssal.LLM(sys.argv[1], threads=3, max_context=4096)
prompts = [[1, 2, 3] * 30]
expected = llm.generate(prompts, 3)[0].token_ids
"""

DAEMON_STILL_GENERATING = """
started = threading.Event()
def generate():
    while True:
        llm.generate(prompts, 30, ignore_eos=True)
        started.set()
threading.Thread(target=generate, daemon=True).start()
started.wait()
"""

FORKED_CHILD = """
time.sleep(0.05)  # The workers go to sleep.
if os.fork() == 0:
    sys.exit(llm.generate(prompts, 3)[0].token_ids != expected)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


FORKED_WHILE_BUSY = """
def prompt_of(text):
    return llm.detokenize(llm.apply_chat_template([{"role": "user", "content": text}]))

def chat(stop):
    while not stop.is_set():
        llm.chat([{"role": "user", "content": "the parent"}], 30)

prompt_of("warm")
busy = threading.Thread(target=chat, args=[stop := threading.Event()])
busy.start()
for child in range(3):
    if os.fork() == 0:
        assert all(f"{child} of {n}." in prompt_of(f"{child} of {n}.") for n in range(40))
        sys.exit(llm.generate(prompts, 3)[0].token_ids != expected)
statuses = [os.wait()[1] for _ in range(3)]
stop.set()
sys.exit(any(statuses) or "last" not in prompt_of("last"))
"""


@pytest.mark.parametrize(
    "script",
    [DAEMON_STILL_GENERATING, FORKED_CHILD, FORKED_WHILE_BUSY],
    ids=["daemon", "fork", "fork-while-busy"],
)
def test_exit(folder, script):
    command = [sys.executable, "-c", START + script, folder]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
