from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from abyssal import _core
from abyssal._cli import flags
from abyssal._cli.output import printable
from abyssal._models.loading import locate_to_convert
from abyssal._progress import progress_bar
from abyssal._runtime.options import make_options
from abyssal._units import format_bytes


def convert(
    paths: Annotated[
        list[str], Argument(metavar="[MODEL] OUT", help="The model, and the folder to write.")
    ],
    *,
    weights: flags.Weights = "auto",
    shape: flags.ShapeFlags,
    threads: flags.Threads = None,
    draft_tokens: Annotated[
        int | None, Option(help="0 leaves the draft layer out; more gives a --shape one.")
    ] = None,
    yarn_beta_fast: flags.YarnBetaFast = None,
) -> None:
    """Quantise a model once, into a folder that loads by mapping.

    After an interruption, the same command resumes.
    """
    *models, out = paths
    if len(models) != (shape.shape is None) or not out:
        raise flags.UsageError("give MODEL and OUT, or --shape and OUT")
    if out.rstrip("/").lower().endswith(".gguf"):
        raise flags.UsageError(f"convert writes a folder, not GGUF: name it {Path(out).stem!r}")
    options = make_options(
        weights=weights,
        threads=threads,
        draft_tokens="auto" if draft_tokens is None else draft_tokens,
        yarn_beta_fast=yarn_beta_fast,
    )
    model = models[0] if models else None
    source = shape.source(model, lambda name: locate_to_convert(name, options))

    with progress_bar("Converting", in_bytes=True) as report:
        _core.convert(source, Path(out), options, report)
    info = _core.describe(Path(out), make_options())
    size = format_bytes(info.memory.weights)
    print(f"{printable(out)}: {size} of {info.weights} weights", flush=True)
