"""What users of llama.cpp and Ollama type: it works, or the error names what to type here."""

from collections.abc import Iterator, Mapping
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from abyssal._cli.flags import UsageError


def _each(table: dict[str, str]) -> dict[str, str]:
    return {name: meaning for names, meaning in table.items() for name in names.split()}


_MODEL_FLAGS = ("-m", "--model", "-hf", "-hfr", "--hf-repo")
_SAME = _each(
    {
        "-c --ctx-size": "--max-context",
        "--temp": "--temperature",
        "--n-predict --predict": "--max-tokens",
        "-s": "--seed",
        "-sys --system-prompt": "--system",
        "--repeat-penalty": "--repetition-penalty",
        "-r --reverse-prompt": "--stop",
        "--chat-template-kwargs": "--template-args",
        "--thinking --think=true": "--think",
        "--no-thinking --think=false": "--no-think",
        "-no-cnv --no-conversation": "--raw",
        "-ub --ubatch-size": "--prefill-chunk",
        "-np --parallel": "--max-sequences",
        "-a --alias": "--model-name",
    }
)
# With these values, llama.cpp does what happens here without the flag.
_DEFAULTS = {
    "--max-tokens": ("-1", "-2"),
    "--max-context": ("0",),
    "--seed": ("-1",),
    "--threads": ("-1",),
}
_ADVICE = _each(
    {
        "-ngl --gpu-layers --n-gpu-layers": "use --device cuda, which places the layers itself",
        "-cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor": "use --experts auto or cpu",
        "-ctk -ctv --cache-type-k --cache-type-v": "use --cache, such as --cache q8",
        "-b --batch-size": "use --prefill-chunk",
        "-tb --threads-batch": "use --threads, which serves prompts too",
        "--numa": "use --ranks numa",
        "-md --model-draft --draft --draft-max": "use --draft-tokens, which needs no second model",
        "-hff --hf-file": "name the model as OWNER/REPOSITORY:FILE.gguf",
        "--reasoning-budget": "use --no-think or --reasoning-effort",
        "-i --interactive -if --interactive-first -cnv --conversation": "`abyssal chat` converses",
        "-p --prompt -f --file -st --single-turn": "`abyssal generate` answers one prompt",
        "--jinja -fa --flash-attn --mlock --no-mmap -co --color --verbose": "leave it out",
    }
)
_COMMAND_ADVICE = _each(
    {
        "run": "use `abyssal chat MODEL`, or `abyssal generate MODEL PROMPT` for one reply",
        "show": "use `abyssal info MODEL`",
        "ls": "use `abyssal list`",
        "rm": "models are in the Hugging Face cache, so use `hf cache rm model/OWNER/REPOSITORY`",
        "create quantize": "use `abyssal convert MODEL OUT --weights q4`",
        "server": "use `abyssal serve MODEL`",
        "help": "use `abyssal --help`",
    }
)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        own = {name: each for each in options for name in (*each.opts, *each.secondary_opts)}
        return super().parse_args(ctx, _respelled(iter(args), own))


class Group(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if advice := _COMMAND_ADVICE.get(args[0]):
            raise UsageError(f"there is no command {args[0]}: {advice}")
        return super().resolve_command(ctx, args)


def _respelled(words: Iterator[str], own: Mapping[str, TyperOption]) -> list[str]:
    """It comes before the parser, which would read -ngl as -n gl."""
    models: list[str] = []
    others: list[str] = []
    refusals: list[str] = []
    for word in words:
        typed, equals, attached = (word, "", "") if word in _SAME else word.partition("=")
        name = typed if typed in own else _SAME.get(typed, typed)
        if word == "--":
            others += [word, *words]
        elif name in _MODEL_FLAGS or (name in own and not own[name].is_flag):
            if (value := attached if equals else next(words, None)) is None:
                raise UsageError(f"{typed} needs a value")
            if name in _MODEL_FLAGS:
                models.append(value)
            elif value not in _DEFAULTS.get(own[name].opts[0], ()):
                others += [name, value]
        elif name in own:
            others.append(name + equals + attached)
        elif typed in _ADVICE or typed in _SAME:
            refusals.append(f"{typed} ({_ADVICE.get(typed, 'leave it out')})")
        else:
            others.append(word)
    if refusals:
        raise UsageError(f"this command has no {', no '.join(refusals)}")
    if len(models) > 1:
        raise UsageError(f"give one model, not {' and '.join(models)}")
    return models + others
