"""A process that has used an engine can always end."""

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


@pytest.mark.parametrize("script", [DAEMON_STILL_GENERATING, FORKED_CHILD], ids=["daemon", "fork"])
def test_exit(checkpoint, script):
    command = [sys.executable, "-c", START + script, checkpoint("deepseek-v3")]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
