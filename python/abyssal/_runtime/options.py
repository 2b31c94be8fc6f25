"""The arguments of `LLM`. This one table gives its signature, its help and the commands' flags."""

import copy
import functools
import os
import typing
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from abyssal import _core
from abyssal._arguments import flag, integer, number, optional, size, text, wrong
from abyssal._models.loading import DEMO_FOLDER
from abyssal._runtime import process_group, torch_options

# From the most precise to the least.
WEIGHT_FORMATS = ("f32", "bf16", "fp8", "q8", "q4")
CACHE_FORMATS = ("f32", "bf16", "fp8", "q8")


@dataclass(frozen=True)
class About:
    help: str
    check: Callable[[str, object], object] | None
    """Gives the value for the C++ field of the same name. None: there is no such field."""


def _optional(check: Callable[[str, object], object]) -> Callable[[str, object], object]:
    return functools.partial(optional, check)


def _draft_count(name: str, value: object) -> int | None:
    if not isinstance(value, str):
        return integer(name, value)
    if value != "auto":
        raise wrong(name, '"auto" or a count', value)
    return None


def _folder(name: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path or "\0" in path:
        raise wrong(name, "the path of a folder", value)
    return os.path.expanduser(path)


@dataclass(frozen=True)
class Arguments:
    model: Annotated[
        str | os.PathLike[str],
        About(
            "A folder, a file in one, a GGUF file, a hub name, or demo for the bundled model.", None
        ),
    ] = DEMO_FOLDER
    weights: Annotated[str, About("auto (as published), f32, bf16, fp8, q8 or q4.", text)] = "auto"
    cache: Annotated[str, About("The KV cache: auto, f32, bf16, fp8 or q8.", text)] = "auto"
    device: Annotated[str, About("cpu, cuda, cuda:1, or such as torch:hpu.", text)] = "cpu"
    threads: Annotated[
        int | None, About("By default, the physical cores that it may use.", _optional(integer))
    ] = None
    draft_tokens: Annotated[
        int | Literal["auto"],
        About(
            "Speculative decoding: auto, or 0 to 3 tokens (DSpark: 5). It changes no output.",
            _draft_count,
        ),
    ] = "auto"
    prefill_chunk: Annotated[
        int | None, About("Prompt tokens that attend at once.", _optional(integer))
    ] = None
    max_context: Annotated[
        int | None,
        About(
            "Tokens of KV cache, which running requests share. By default the model's limit, or "
            "what memory allows.",
            _optional(integer),
        ),
    ] = None
    _: KW_ONLY
    memory: Annotated[
        int | str | None,
        About(
            "The most RAM that the process may use, such as 48GiB. By default, what is available. "
            "Routed experts that don't fit are read from disk as needed.",
            _optional(size),
        ),
    ] = None
    max_sequences: Annotated[
        int | None, About("Requests that run at once. More wait their turn.", _optional(integer))
    ] = None
    prefix_cache: Annotated[
        bool, About("Reuse what earlier prompts computed. That can change rounding.", flag)
    ] = False
    disk_cache: Annotated[
        str | os.PathLike[str] | None,
        About(
            "A folder that keeps what prompts computed across restarts. It turns the prefix cache "
            "on. Its files reveal the prompts.",
            _optional(_folder),
        ),
    ] = None
    disk_cache_size: Annotated[
        int | str | None, About("The most that it may hold. By default 32GiB.", _optional(size))
    ] = None
    experts: Annotated[
        str, About("With a GPU, where the routed experts are: auto, cpu or gpu.", text)
    ] = "auto"
    hot_experts: Annotated[
        int | str | None,
        About(
            "The most GPU memory for copies of the experts in RAM that are chosen most, such as "
            "8GiB. By default all that is spare, or with experts=cpu none.",
            _optional(size),
        ),
    ] = None
    stream_rows: Annotated[
        int | None,
        About(
            "Send an expert in RAM to the GPU if it has so many of a prompt's rows. 0: never. "
            "By default, rates measured at load decide.",
            _optional(integer),
        ),
    ] = None
    graphs: Annotated[bool, About("Let a GPU replay decode steps as CUDA graphs.", flag)] = True
    ranks: Annotated[
        str | None,
        About(
            "mpi runs one model over all the processes that mpirun started, and torch over "
            "torchrun's. Only on rank 0 does LLM() return. The others work for it until it lets go "
            "of the model, and then raise SystemExit.",
            None,
        ),
    ] = None
    expert_split: Annotated[
        str, About("Among ranks: width (tensor parallel) or expert (expert parallel).", text)
    ] = "width"
    rank_timeout: Annotated[
        float, About("Seconds for which a rank may be silent, or hold up a step.", None)
    ] = 60.0
    row_buckets: Annotated[
        Sequence[int] | None,
        About("The rows to which a PyTorch device pads a step, as 1,8,512.", None),
    ] = None
    page_buckets: Annotated[
        Sequence[int] | None,
        About("The same for the pages of KV cache that decode rows read.", None),
    ] = None
    warm_up: Annotated[
        bool | None,
        About("Run all those shapes at the start. By default, unless on CPU or CUDA.", None),
    ] = None
    yarn_beta_fast: Annotated[
        float | None,
        About(
            "For a Kimi GGUF file that asks for it: 1 for K2, 32 from K2.5 on.", _optional(number)
        ),
    ] = None

    def options(self) -> _core.Options:
        """Also joins the other ranks, and opens a PyTorch device."""
        options = _core.Options()
        for name, about in ABOUT.items():
            if about.check is not None:
                setattr(options, name, about.check(name, getattr(self, name)))
        options.ranks = process_group.join(self.ranks, self.rank_timeout, options.device)
        rows = torch_options.buckets("row_buckets", self.row_buckets)
        pages = torch_options.buckets("page_buckets", self.page_buckets)
        warms = optional(flag, "warm_up", self.warm_up)
        if options.device.startswith(torch_options.PREFIX):
            opened = torch_options.open_device(options.device, options.ranks is not None)
            from abyssal._torch.device import plug_in

            plug_in(options, opened, rows, pages, warms)
        return options


ABOUT: dict[str, About] = {
    name: typing.get_args(hint)[1]
    for name, hint in Arguments.__annotations__.items()
    if hint is not KW_ONLY
}


def make_options(**arguments: Any) -> _core.Options:
    return Arguments(**arguments).options()


def with_formats(
    options: _core.Options, *, weights: str | None = None, cache: str | None = None
) -> _core.Options:
    changed = copy.copy(options)
    changed.weights = options.weights if weights is None else text("weights", weights)
    changed.cache = options.cache if cache is None else text("cache", cache)
    return changed
