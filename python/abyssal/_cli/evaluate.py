import itertools
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from abyssal import _core
from abyssal._arguments import INT32_MAX
from abyssal._cli import flags
from abyssal._cli.output import fields_of, print_facts, print_json
from abyssal._cli.text_input import read_text
from abyssal._errors import Error
from abyssal._models.loading import load_engine, locate_config, locate_to_run, model_folder
from abyssal._progress import progress_bar
from abyssal._runtime.options import Arguments, with_formats
from abyssal._text.pieces import encode_in_pieces
from abyssal._text.tokenizer import load_tokenizer, no_tokenizer
from abyssal._units import format_bytes


def evaluate(
    model: flags.Model,
    *,
    text: Annotated[str, Option(metavar="FILE", help="UTF-8 text to score. - is standard input.")],
    window: Annotated[int, Option(min=2, max=INT32_MAX, help="Tokens scored together.")] = 512,
    max_tokens: Annotated[
        int | None, Option(min=2, max=INT32_MAX, help="Score only the text's start.")
    ] = None,
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="Compare with this, such as the unconverted model."),
    ] = None,
    reference_weights: Annotated[
        str | None, Option(help="The reference's format, by default f32; none skips it.")
    ] = None,
    engine: Arguments,
    json: flags.Json = False,
) -> None:
    """Measure perplexity, and KL divergence from a reference.

    The reference is the same model in exact mode, unless the model is converted or already exact.
    """
    if reference is not None and reference_weights == "none":
        raise flags.UsageError("--reference does not go with --reference-weights none")
    content = read_text(text, limit=None)
    options = engine.options()
    options.draft_tokens = 0  # Nothing is generated.
    if options.max_context is None:
        options.max_context = window
    path = locate_to_run(model, options)
    tokenizer = load_tokenizer(model_folder(path))
    if tokenizer is None:
        raise no_tokenizer(model_folder(path))
    pieces = encode_in_pieces(tokenizer, content)
    tokens = list(itertools.islice(itertools.chain.from_iterable(pieces), max_tokens))
    if len(tokens) < 2:
        raise Error(f"{text} is too short to score: it needs at least 2 tokens")

    precise = _plan_reference(path, options, reference, reference_weights)
    tested = load_engine(path, options)
    judge = load_engine(*precise) if precise else None
    with progress_bar("Scoring") as report:
        evaluation = _core.evaluate(tested, tokens, window, tokenizer.bos, judge, report)

    result: dict[str, Any] = {
        "weights": tested.info.weights,
        "cache": tested.info.cache,
        "scored_tokens": evaluation.scored_tokens,
        "perplexity": evaluation.perplexity,
    }
    if judge and evaluation.comparison:
        result |= {"reference_weights": judge.info.weights, "reference_cache": judge.info.cache}
        result |= fields_of(evaluation.comparison)
    if json:
        print_json(result)
    else:
        print_facts(_facts(result))


def _plan_reference(
    path: Path, options: _core.Options, reference: str | None, weights: str | None
) -> tuple[Path, _core.Options] | None:
    tested = _core.describe(path, options)
    is_exact = tested.weights == tested.cache == "f32"
    is_unasked = reference is None and weights is None
    if weights == "none" or (is_unasked and (is_exact or tested.converted)):
        return None

    config = path if reference is None else locate_config(reference)
    if weights is None:
        published = _core.describe(config, with_formats(options, weights="auto"))
        weights = "auto" if published.converted else "f32"
    precise = with_formats(options, weights=weights, cache="f32")
    needed = tested.memory.total + _core.describe(config, precise).memory.total
    if needed > tested.memory.available:
        raise Error(
            f"the model and its {weights} reference need {format_bytes(needed)} of memory, but "
            f"{format_bytes(tested.memory.available)} is available: choose smaller "
            "--reference-weights, or none"
        )
    return (path if reference is None else locate_to_run(reference, precise)), precise


def _facts(result: dict[str, Any]) -> dict[str, str]:
    facts = {
        "Model": "{weights} weights, {cache} cache",
        "Scored tokens": "{scored_tokens}",
        "Perplexity": "{perplexity:.4f}",
    }
    if "kl_divergence" in result:
        facts |= {
            "Reference": "{reference_weights} weights, {reference_cache} cache",
            "Its perplexity": "{reference_perplexity:.4f}",
            "KL divergence": "{kl_divergence:.6f} nats",
            "Top-1 agreement": "{top1_agreement:.2%}",
        }
    return {name: layout.format_map(result) for name, layout in facts.items()}
