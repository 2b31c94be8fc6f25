"""Runs the docs' examples, with the bundled model in place of theirs, and follows their links."""

import inspect
import re
import shlex
import shutil
import subprocess

import pytest
import typer

import abyssal
import commands
import examples
import gguf_files
import servers
import texts
from abyssal._cli import main
from abyssal._models.loading import DEMO_FOLDER

# Lines of other programs, which take minutes, or which no test can run.
OTHER_PROGRAMS = re.compile(
    r"(\w+=\S+ )?make\b|cmake |\. \.venv|pip |build/cuda/|lm-eval |guidellm "
)
# Commands whose flags alone are checked. They need gigabytes, a GPU, the hub or other machines, or
# another test takes the seconds that they do.
ONLY_PARSED = re.compile(
    r"(bench|convert) --shape|--ceilings|--device (cuda|torch)|OWNER/|^mpirun|abyssal check"
)
ABYSSAL = re.compile(r"(?:^|[ /])abyssal ([a-z]+\b.*)")
LINES = examples.shell_lines()


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "text").write_text("What is 418 + 267? The sum is 685.\n" * 4)
    commands.output_of("convert", "demo", folder / "converted", "--weights", "q4")
    file = gguf_files.build("deepseek-v3", vocab_size=texts.VOCAB_SIZE)
    file.add_vocabulary().write(folder / "model.gguf")
    return {
        r"MODEL|deepseek-ai/.*": DEMO_FOLDER,
        r"~/\.cache/abyssal": folder / "prompts",
        r"CONVERTED|OUT|v2-lite|v3-q4": folder / "converted",
        r"FILE": folder / "text",
        r".*\.gguf": folder / "model.gguf",
    }


def arguments_of(line, stand_ins):
    def replaced(word):
        return next((path for name, path in stand_ins.items() if re.fullmatch(name, word)), word)

    return [*map(replaced, shlex.split(ABYSSAL.search(line)[1]))]


def parse(arguments):
    app = typer.main.get_command(main._make_app())
    app.commands[arguments[0]].make_context(arguments[0], [*map(str, arguments[1:])])


@pytest.mark.parametrize("line", [line for line in LINES if ABYSSAL.search(line)])
def test_a_command_works(line, stand_ins, tmp_path):
    arguments = arguments_of(line, stand_ins)
    parse(arguments)
    if ONLY_PARSED.search(line):
        return
    if arguments[0] == "serve":
        here = ("--host", "127.0.0.1", "--port", 0)
        with servers.serving(*arguments[1:], *here, logs="demonstration") as server:
            assert server.http.get("/health").status_code == 200
        return
    if arguments[0] == "convert":
        arguments[2] = tmp_path / "out"
    if arguments[0] == "chat":  # A model with random weights need never stop.
        arguments += ["-n", 8]
    if arguments[0] == "bench":
        arguments += ["-r", 1, "-p", 32, "-n", 4]
    result = commands.run(*arguments, stdin="What is 418 + 267?\n")
    assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr


@pytest.mark.parametrize("line", [line for line in LINES if line.startswith("curl ")])
def test_a_request_works(line, server):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    words = shlex.split(line.replace(":8000", f":{server.port}"))
    assert subprocess.check_output([*words, "--silent", "--fail", "--noproxy", "*"])


def test_no_line_is_passed_over():
    for line in LINES:
        if script := re.match(r"python (\S+)", line):  # A benchmark.
            source = (examples.ROOT / script[1]).read_text()
            for flag in re.findall(r" (--?[a-z-]+)", line.partition('"')[0]):
                assert f'"{flag}"' in source, line
        else:
            assert ABYSSAL.search(line) or OTHER_PROGRAMS.match(line) or line[:5] == "curl ", line


@pytest.mark.parametrize("program", examples.programs(with_torch=False), ids=len)
def test_a_program_works(program, capsys):
    exec(re.sub(r'LLM\("[^"]+"', 'LLM("demo"', program), {})
    assert capsys.readouterr().out.strip()


def test_every_option_is_in_the_reference():
    page = (examples.ROOT / "docs" / "reference" / "options.md").read_text()
    names = list(inspect.signature(abyssal.LLM).parameters)
    assert names[:3] == ["model", "weights", "cache"]
    assert [name for name in names[1:] if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    "page", [*examples.DOCS, *examples.ROOT.glob("C*.md")], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
