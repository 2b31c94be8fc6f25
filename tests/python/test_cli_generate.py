"""The commands that write text, and what all commands do on bad input."""

import importlib.metadata
import inspect
import os
import pty
import signal
import subprocess
import sys

import pytest

import abyssal
import families
import texts
from abyssal._runtime.request import Sampling
from commands import command_line, json_of, output_of, refusal_of, run
from texts import assistant, user

SHORT = ("--max-tokens", 12, "--ignore-eos")


def reply(llm, *messages, **keywords):
    return llm.chat(messages, 12, ignore_eos=True, **keywords)


def test_a_prompt_goes_through_the_template(folder, llm):
    assert output_of("generate", folder, "-p", "hi", *SHORT) == reply(llm, user("hi")).text + "\n"


def test_a_raw_prompt_does_not(folder, llm):
    result = json_of("generate", folder, "-p", "hi", "--raw", *SHORT)
    assert result["prompt_token_ids"] == llm.tokenize("hi")


def test_flags_reach_the_template_and_the_sampler(folder, llm):
    sampling = {"temperature": 1.5, "top_k": 20, "presence_penalty": 0.5, "seed": 3, "logprobs": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    flags += ["--system", "Be brief.", "--template-args", '{"thinking": true}']
    result = json_of("generate", folder, "-p", "hi", *flags, *SHORT)
    system = {"role": "system", "content": "Be brief."}
    expected = reply(llm, system, user("hi"), template_args={"thinking": True}, **sampling)
    for key in ("prompt_token_ids", "token_ids", "text", "finish_reason"):
        assert result[key] == getattr(expected, key)
    assert result["logprobs"][0]["logprob"] == expected.logprobs[0].logprob
    assert {"load_seconds", "decode_tokens_per_second"} <= result["timings"].keys()


def test_every_argument_is_a_flag():
    names = {*inspect.signature(abyssal.LLM).parameters, *Sampling.__annotations__}
    names |= {*inspect.signature(abyssal.LLM.generate).parameters}
    words = output_of("generate", "--help").split()
    for name in names - {"self", "model", "prompts", "sampling"}:
        assert f"--{name.replace('_', '-')}" in words


def test_a_model_without_a_tokenizer_prints_ids(checkpoint):
    folder = checkpoint("llama")
    expected = abyssal.LLM(folder).generate([[5, 6, 7]], 12, ignore_eos=True)[0].token_ids
    printed = output_of("generate", folder, "--token-ids", "5,6,7", *SHORT)
    assert printed == ",".join(map(str, expected)) + "\n"


def test_generation_is_unlimited_by_default(folder):
    result = json_of("generate", folder, "--token-ids", "5", "--ignore-eos", "--max-context", 64)
    assert (len(result["token_ids"]), result["finish_reason"]) == (63, "length")


def test_generating_imports_no_heavy_library(folder):
    result = run("generate", folder, "-p", "hi", *SHORT, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "tokenizers" in imported
    assert not imported & {"numpy", "rich", "pydantic", "huggingface_hub", "torch", "transformers"}
    assert not imported & {"prompt_toolkit", "markdown_it"}


def test_chat_remembers_until_it_is_cleared(folder, llm):
    first = reply(llm, user("a")).text
    second = reply(llm, user("a"), assistant(first), user("b")).text
    printed = output_of("chat", folder, *SHORT, stdin="a\r\n\nb\n/clear\na\n/exit\nc\n")
    assert printed == f"{first}\n{second}\n{first}\n"


def test_chat_takes_no_unfinished_thought_for_an_answer(tmp_path):
    template = texts.TEMPLATE.replace("{% if thinking %}", "{% if true %}").replace(
        "{{ message.content }}{{ eos", "{{ raise_exception('got ' + message.content + '.') }}{{ eos"
    )
    families.write(tmp_path, template + "{# </think> #}", reply=["Hmm", "</think>", "Yes"])
    for count, answer in ((1, ""), (9, "Yes")):
        assert f"got {answer}." in run("chat", tmp_path, "-n", count, stdin="a\nb\n").stderr


def test_chat_needs_a_template(checkpoint):
    assert "no chat template" in refusal_of("chat", checkpoint("llama"))


def test_a_terminal_gets_no_control_characters(folder):
    # At this temperature, every byte is as likely as any other.
    sampling = ("--temperature", 1000, "--seed", 1, "--ignore-eos")
    arguments = ("generate", folder, "-p", "hi", *sampling, "--threads", 1)
    assert "\x1b" in output_of(*arguments)

    screen, terminal = pty.openpty()
    with subprocess.Popen(command_line(*arguments), stdout=terminal) as process:
        os.close(terminal)
        shown = read_until_closed(screen)
    assert process.returncode == 0
    assert "\\x1b" in shown
    assert not set(shown.replace("\r\n", "")) & {*"\x1b\x07\x08\r\x9b"}


def read_until_closed(screen):
    shown = b""
    with open(screen, "rb", buffering=0) as reader:
        while True:
            try:
                shown += reader.read(4096)
            except OSError:  # How a terminal says that its last writer has gone.
                return shown.decode()


def test_an_error_line_has_no_control_characters_or_markup(tmp_path):
    texts.write_model(tmp_path, chat_template="{{ raise_exception('\x1b[2J[red]no[/red]') }}")
    assert r"\x1b[2J[red]no[/red]" in refusal_of("generate", tmp_path, "-p", "hi")


@pytest.fixture
def talking(checkpoint):
    """A command that has begun to print, and has far to go."""
    arguments = command_line("generate", checkpoint("llama"), "--token-ids", "5", "--ignore-eos")
    with subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.read(1)
        yield process
        process.kill()


def test_a_closed_pipe_is_quiet(talking):
    talking.stdout.close()
    assert (talking.stderr.read(), talking.wait()) == (b"", 1)


def test_ctrl_c_is_quiet(talking):
    talking.send_signal(signal.SIGINT)
    assert (talking.communicate(timeout=60)[1], talking.returncode) == (b"", 130)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ((), 2, "there is no prompt"),
        (("-p", "a", "--token-ids", "5"), 2, "a prompt or --token-ids"),
        (("--token-ids", "5,x"), 2, "--token-ids"),
        (("-p", "a", "--top-k", "many"), 2, "--top-k"),
        (("-p", "a", "--tempreature", "1"), 2, "--tempreature"),
        (("-p", "a", "--template-args", "[]"), 2, "JSON object"),
        (("-p", "a", "--raw", "--system", "b"), 2, "--raw"),
        (("--token-ids", "99999"), 1, "99999"),
        (("--token-ids", str(2**40)), 1, "--token-ids"),
        (("-p", "a", "--temperature", "nan"), 1, "temperature"),
        (("-p", "a", "--weights", "q3"), 1, "q3"),
        (("-p", "a", "--draft-tokens", "4"), 1, "draft_tokens"),
        (("-p", os.fsdecode(b"caf\xe9")), 1, "not valid Unicode"),
        (("-p", "a" * 200, "--max-context", "64"), 1, "context"),
    ],
)
def test_bad_input_gives_one_line(folder, arguments, status, cause):
    assert cause in refusal_of("generate", folder, *arguments, status=status)


def test_the_installed_command_knows_its_version():
    script = os.path.join(os.path.dirname(sys.executable), "abyssal")
    printed = subprocess.check_output([script, "--version"], text=True)
    assert printed == f"abyssal {importlib.metadata.version('abyssal')}\n"
