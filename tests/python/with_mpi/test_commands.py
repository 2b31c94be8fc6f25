"""The commands under mpirun, and with --ranks."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios

import pytest

import abyssal
import checkpoints
import commands
import jobs
import servers
from commands import command_line
from texts import user

SUM = "What is 418 + 267?"
GENERATE = ("generate", "-p", SUM, "--temperature", 0, "--threads", 1)


def refusal_of(line):
    process = jobs.run(line)
    assert (process.returncode, process.stdout) == (1, ""), process.stderr
    [complaint] = jobs.complaints(process.stderr)
    return complaint


def test_only_the_first_rank_speaks():
    process = jobs.run([*jobs.mpirun(3), *command_line(*GENERATE)])
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("The sum is 685") == 1
    assert len(process.stderr.splitlines()) == 1  # The notice about the demonstration model.


@pytest.mark.parametrize("own_launcher", [False, True])
def test_chat_reads_its_input(own_launcher):
    line = command_line("chat", "demo", "--temperature", 0, "--threads", 1)
    line = [*line, "--ranks", "2"] if own_launcher else [*jobs.mpirun(2), *line]
    process = jobs.run(line, stdin=f"{SUM}\n/clear\nWhat is 100 + 23?\n")
    assert (process.returncode, process.stderr) == (0, "")
    assert "The sum is 685" in process.stdout
    assert "The sum is 123" in process.stdout


def test_generate_adds_a_pipe_with_its_own_ranks():
    flags = ("generate", "demo", "-p", "b", "-n", 1, "-t", 1, "--ranks", 2)
    expected = abyssal.LLM("demo").apply_chat_template([user("a\n\nb")])
    assert commands.json_of(*flags, stdin="a")["prompt_token_ids"] == expected


def test_bench_counts_the_collectives():
    flags = ("bench", "demo", "-p", 0, "-n", 5, "-d", 70, "-r", 1, "-t", 1, "--profile")
    [whole], [half] = (commands.json_of(*flags, "--ranks", count) for count in (1, 2))
    calls = {each["operation"]: each["calls"] for each in half["profile"]}
    layers = commands.json_of("info", "demo")["architecture"]["layers"]
    assert (calls["all_reduce"], calls["gather logits"]) == (5 * (2 * layers + 1), 5)
    assert half["weights_read_per_token"] < whole["weights_read_per_token"]


def test_ranks_1_runs_a_copy_on_each():
    process = jobs.run([*jobs.mpirun(2), *command_line(*GENERATE, "--ranks", 1, "--json")])
    assert process.stdout.count("The sum is 685") == 2  # Streamed, the two would interleave.


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--weights", "q4"), "weights: rank 0 has 'fp8' and rank 1 has 'q4'"),
        (("--expert-split", "expert"), "expert_split"),
        (("--max-context", 256), "max_context"),
    ],
)
def test_ranks_with_other_options_refuse_to_start(flags, cause):
    line = command_line(*GENERATE, "demo")
    assert f"disagree on {cause}" in refusal_of(jobs.mpirun_each(line, [*line, *map(str, flags)]))


def test_ranks_with_other_kernels_refuse_to_start():
    line = command_line(*GENERATE, "demo")
    assert "ABYSSAL_ISA" in refusal_of(jobs.mpirun_each(line, ["env", "ABYSSAL_ISA=scalar", *line]))


def generate_with_each(*folders):
    flags = ("--token-ids", "5,6", "-n", 2, "-t", 1)
    return jobs.mpirun_each(*(command_line("generate", folder, *flags) for folder in folders))


def test_no_rank_drafts_if_one_lacks_the_draft_layer(checkpoint, tmp_path):
    partial = checkpoints.build("deepseek-v3")
    del partial.tensors[f"model.layers.{partial.config['num_hidden_layers']}.enorm.weight"]
    whole, lacking = checkpoint("deepseek-v3"), partial.write(tmp_path)
    expected = jobs.run(generate_with_each(whole, whole)).stdout
    for folders in ((whole, lacking), (lacking, whole)):
        process = jobs.run(generate_with_each(*folders))
        assert (process.returncode, process.stdout) == (0, expected), process.stderr


def test_ranks_with_other_models_refuse_to_start(checkpoint, tmp_path):
    tuned = checkpoints.build("llama")
    tuned.tensors["model.layers.1.self_attn.o_proj.weight"].data[...] += 1
    assert "model's weights" in refusal_of(
        generate_with_each(checkpoint("llama"), tuned.write(tmp_path))
    )
    assert "config" in refusal_of(generate_with_each(checkpoint("llama"), checkpoint("qwen2")))


def test_a_config_saved_on_windows_is_the_same_model(checkpoint, tmp_path):
    copy = shutil.copytree(checkpoint("llama"), tmp_path / "copy")
    text = json.dumps(json.loads((copy / "config.json").read_text()), indent=4)
    (copy / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert jobs.run(generate_with_each(checkpoint("llama"), copy)).returncode == 0


def test_a_rank_that_cannot_load_is_named(checkpoint, tmp_path):
    complaint = refusal_of(generate_with_each(checkpoint("llama"), tmp_path / "absent"))
    assert complaint.startswith("abyssal: rank 1 on ")
    assert "absent" in complaint
    assert "absent" in refusal_of(generate_with_each(tmp_path / "absent", checkpoint("llama")))


def test_launched_ranks_fail_as_one_process_does():
    assert "4 attention heads, too few for 5" in commands.refusal_of(
        *GENERATE, "demo", "--ranks", 5
    )
    assert "--ranks" in commands.refusal_of(*GENERATE, "--ranks", "many", status=2)
    assert "openmpi-bin" in commands.refusal_of(*GENERATE, "--ranks", 2, env={"PATH": ""})


def test_launched_ranks_drain_on_sigterm():
    with servers.serving("demo", "--ranks", 2) as server:
        body = {"prompt": [5], "max_tokens": 300, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", servers.COMPLETIONS, json=body) as response:
            lines = response.iter_lines()
            next(lines)
            server.process.terminate()
            assert "data: [DONE]" in list(lines)
        server.process.wait(servers.PATIENCE)


def test_launched_ranks_open_no_port_to_the_network(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with servers.serving("demo", "--ranks", 2) as server:
        server.answer(servers.COMPLETIONS, prompt=[5], max_tokens=2)
        ranks = [jobs.process_of_rank(rank, str(tmp_path)) for rank in (0, 1)]
        assert [*map(servers.listening_addresses, ranks)] == [[f"0100007F:{server.port:04X}"], []]


def test_numa_pins_a_rank_to_each_node(tmp_path):
    """The machine is made to seem to have a node for each of two processors."""
    program = (
        "import os, sys; from abyssal._cli import main, numa; "
        "numa.nodes = lambda: [[cpu] for cpu in (sorted(os.sched_getaffinity(0)) * 2)[:2]]; "
        "sys.exit(main.main())"
    )
    marker = str(tmp_path)
    flags = ("serve", "demo", "--port", "0", "--ranks", "numa")
    with subprocess.Popen(
        [sys.executable, "-c", program, *flags],
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": marker},
    ) as launcher:
        try:
            assert launcher.stdout.readline().startswith(b"Serving at")
            masks = [os.sched_getaffinity(jobs.process_of_rank(rank, marker)) for rank in (0, 1)]
        finally:
            launcher.send_signal(signal.SIGKILL)
    assert masks == [{cpu} for cpu in (sorted(os.sched_getaffinity(0)) * 2)[:2]]
    jobs.wait_until_gone(marker)


def test_arguments_and_the_current_folder_stay_data(tmp_path):
    (tmp_path / "typer.py").write_text("raise SystemExit(9)")
    long = tmp_path / ("x" * 120)
    long.mkdir()
    line = [sys.executable, "-P", *command_line(*GENERATE, "demo", "--stop", ":", "--ranks", 2)[1:]]
    process = subprocess.run(
        line, cwd=tmp_path, capture_output=True, env=os.environ | {"TMPDIR": str(long)}
    )
    assert (process.returncode, process.stderr) == (0, b"")
    assert process.stdout.endswith(b"Ones\n")


def test_a_closed_pipe_ends_launched_ranks_quietly():
    line = command_line(*GENERATE, "demo", "--ignore-eos", "--ranks", 2)
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_chat_that_loses_a_rank_says_so_and_restores_the_terminal(tmp_path):
    keyboard, terminal = pty.openpty()
    before = termios.tcgetattr(terminal)
    line = command_line("chat", "demo", "--ignore-eos", "-t", 1, "--ranks", 2)
    streams = {"stdin": terminal, "stdout": terminal, "stderr": subprocess.PIPE}
    environment = {"TMPDIR": str(tmp_path), "TERM": "xterm", "ABYSSAL_HISTORY": "0"}

    def read_until(text):
        seen = b""
        while text not in seen:
            seen += os.read(keyboard, 4096)

    with subprocess.Popen(line, env=os.environ | environment, **streams) as chat:
        read_until(b"> ")
        os.write(keyboard, f"{SUM}\n".encode())
        read_until(b"Ones")
        chat.send_signal(signal.SIGINT)  # It stops only the reply.
        read_until(b"Send a message")
        os.kill(jobs.process_of_rank(1, str(tmp_path)), signal.SIGKILL)
        assert b"rank 1" in chat.stderr.read()
    assert (chat.returncode, termios.tcgetattr(terminal)) == (1, before)


def test_a_ranks_children_leave_the_job_alone():
    program = f"""
import os, subprocess, sys, abyssal
llm = abyssal.LLM(ranks="mpi", threads=1)
if (child := os.fork()) == 0:
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
subprocess.run({command_line(*GENERATE, "demo")!r}, check=True)
print(llm.chat([{{"role": "user", "content": {SUM!r}}}], temperature=0).text)
"""
    process = jobs.run([*jobs.mpirun(2), sys.executable, "-c", program])
    assert (process.returncode, process.stdout.count("The sum is 685")) == (0, 2), process.stderr


def test_separate_slurm_tasks_stay_separate():
    assert "685" in commands.output_of(*GENERATE, "demo", env={"PMI_SIZE": "4"})
