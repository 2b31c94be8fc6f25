"""Where `generate` finds its prompt, and the flags and commands of other engines."""

import json
import shlex
import socket
import subprocess
import sys

import pytest
import typer

import abyssal
import commands
import families
from abyssal._cli import main, text_input
from texts import user

SUM = "What is 418 + 267?"


@pytest.fixture
def here(monkeypatch, capsys):
    """Runs a command in this process, which is quicker, and gives its status and its streams."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["abyssal", *map(str, arguments)])
        return main._run(), *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def demo():
    return abyssal.LLM("demo")


def parsed(line):
    name, *words = shlex.split(line)
    return typer.main.get_command(main._make_app()).commands[name].make_context(name, words).params


def shell(script):
    generate = shlex.join(commands.command_line("generate", "demo", "-t", 1))
    line = ["bash", "-c", script.replace("GENERATE", generate)]
    return subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_piped_text_and_files_come_before_the_prompt(demo, tmp_path):
    (tmp_path / "file").write_text("b\nc\n", encoding="utf-8-sig", newline="\r\n")
    result = commands.json_of(
        "generate", "demo", "d", "e", "-f", tmp_path / "file", "-n", 1, stdin="a\n"
    )
    assert result["prompt_token_ids"] == demo.apply_chat_template([user("a\n\nb\nc\n\nd e")])


@pytest.mark.parametrize("flags", [(), ("-p", "-")])
def test_standard_input_can_be_the_prompt(flags):
    assert "The sum is 685." in commands.output_of("generate", "demo", *flags, stdin=f"{SUM}\n")


def test_a_lone_sentence_is_for_the_demonstration_model(here):
    assert "The sum is 685." in here("generate", SUM)[1]
    assert "./my model" in here("generate", "./my model", "-f", __file__)[2]


@pytest.mark.parametrize(
    ("loop", "wrapper"), [("cat {0} | {1}", ""), ("{1} < {0}", ""), ("cat {0} | {1}", "timeout 99")]
)
def test_a_loop_keeps_its_lines(tmp_path, loop, wrapper):
    (tmp_path / "lines").write_text(f"{SUM}\nWhat is 1 + 2?\n")
    body = f'while read q; do {wrapper} GENERATE -p "$q"; done'
    result = shell(loop.format(tmp_path / "lines", body))
    assert result.stdout.count("The sum is") == 2
    assert result.stderr.count("Standard input is left unread") == 1


def test_a_wrapper_passes_its_pipe_on(demo):
    result = shell("echo a | timeout 99 GENERATE -p b -n 1 --json")
    assert json.loads(result.stdout)["prompt_token_ids"] == demo.apply_chat_template(
        [user("a\n\nb")]
    )


def test_a_slow_pipe_is_waited_for(demo):
    start = "from abyssal._cli import main, text_input; text_input._QUIET_SECONDS = 0"
    line = [sys.executable, "-c", f"{start}; main.main()", "generate", "demo", "b", "-n1", "--json"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(line, text=True, **streams) as process:
        assert "Waiting for standard input" in process.stderr.readline()
        result = json.loads(process.communicate("a\n")[0])
    assert result["prompt_token_ids"] == demo.apply_chat_template([user("a\n\nb")])


def test_a_socket_that_node_leaves_open_is_not_waited_for():
    line = commands.command_line("generate", "demo", "-p", SUM)
    silent, open_end = socket.socketpair()
    with silent, open_end:
        result = subprocess.run(line, stdin=silent, capture_output=True, text=True, timeout=120)
    assert "The sum is 685." in result.stdout
    assert "`-f -` reads it" in result.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("é".encode("latin-1"), "not UTF-8"),
        ("a".encode("utf-16-le"), "not UTF-8"),
        (b" \n", "is empty"),
    ],
)
def test_a_file_that_is_no_prompt_is_named(here, tmp_path, content, cause):
    (tmp_path / "file").write_bytes(content)
    status, _, error = here("generate", "demo", "-f", tmp_path / "file")
    assert (status, cause in error, str(tmp_path) in error) == (1, True, True)


def test_text_has_a_limit():
    with pytest.raises(abyssal.Error, match="limit of 10 characters"):
        text_input.read_text(__file__, limit=10)


def test_eval_reads_standard_input(here, tmp_path):
    (tmp_path / "file").write_text(SUM)
    expected = here("eval", "demo", "--text", tmp_path / "file")[1]
    assert commands.output_of("eval", "demo", "--text", "-", stdin=SUM) == expected


def test_a_reply_that_is_cut_short_says_why(here):
    assert here("generate", "demo", SUM)[::2] == (0, "")
    assert here("generate", "demo", SUM, "-n", 3)[::2] == (
        0,
        "The reply was cut short by --max-tokens 3.\n",
    )
    assert "filled the context of 64" in here("generate", "demo", f"{SUM} " * 3, "-c", 64)[2]


def test_info_promises_no_more_context_than_the_model_has(here):
    assert "with a context of 4096 tokens" in here("info", "demo", "-c", "32k")[1]


@pytest.mark.parametrize(
    "template",
    [families.QWEN_TEMPLATE, "{{ messages[0].content }}<think>{# </think> #}"],
    ids=["a switch", "none, as in R1"],
)
def test_the_thinking_switch_is_that_of_python(here, tmp_path, template):
    llm = families.load(tmp_path, template)
    prompts = [llm.apply_chat_template([user("a")], thinking=each) for each in (True, False)]
    assert prompts[0] != prompts[1]
    for flag, prompt in zip(("--think", "--no-think"), prompts, strict=True):
        _, printed, error = here("generate", tmp_path, "a", flag, "-n", 1, "--json")
        assert (f'"prompt_token_ids": {prompt}' in printed, error) == (True, "")


def test_a_switch_that_does_nothing_says_so(here, tmp_path):
    families.write(tmp_path, "{{ messages[0].content }}")
    assert "can't be turned on" in here("generate", tmp_path, "a", "--think", "-n", 1)[2]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "generate hi -m M -c 32k --temp=0.5",
            "generate M hi --max-context 32768 --temperature .5",
        ),
        ("chat -hf O/M:Q8_0 -sys -ngl -t 4", "chat O/M:Q8_0 --system=-ngl --threads 4"),
        ("chat --model=M -n -1 -c 0 -s -1 -t -1", "chat M"),
        ("chat --think=false --repeat-penalty 2", "chat --no-think --repetition-penalty 2"),
        (
            "serve -np 2 -a name -c 1M",
            "serve --max-sequences 2 --model-name name --max-context 1024k",
        ),
        ("bench -m M -r 2 -n 8", "bench M --repetitions 2 --n-gen 8"),
    ],
)
def test_flags_of_other_engines_work(theirs, ours):
    assert parsed(theirs) == parsed(ours)


def test_words_after_two_dashes_are_the_prompt():
    assert list(parsed("generate M -- -m -ngl")["words"]) == ["-m", "-ngl"]


@pytest.mark.parametrize(
    ("line", "causes"),
    [
        ("chat -ngl 99 -ctk q8_0 --jinja", ("--device cuda", "--cache q8", "--jinja (leave it")),
        ("chat -p hi", ("abyssal generate",)),
        ("chat -c lots", ("--max-context", "32k")),
        ("chat -m", ("-m needs a value",)),
        ("chat -m a -hf b/c", ("one model",)),
        ("generate demo a -p b", ("second prompt",)),
        ("run demo", ("abyssal chat MODEL",)),
        ("convert demo out.gguf", ("not GGUF",)),
    ],
)
def test_the_others_are_told_what_to_type(here, line, causes):
    status, printed, error = here(*line.split())
    assert (status, printed, error.count("\n")) == (2, "", 1)
    assert [cause for cause in causes if cause not in error] == []
