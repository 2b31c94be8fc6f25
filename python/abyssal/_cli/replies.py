"""What `generate` and `chat` share: the default model, and how a reply is shown."""

import itertools
import sys
from collections.abc import Iterable

from abyssal._cli.output import print_stream
from abyssal._models.loading import DEMO_FOLDER, DEMO_NAME
from abyssal._runtime import process_group
from abyssal._runtime.llm import LLM
from abyssal._text.tags import THINK

_DEMO_NOTICE = (
    "This is a tiny demonstration model. For a real one, name it: "
    "abyssal chat deepseek-ai/DeepSeek-V2-Lite-Chat --weights q4"
)


def model_or_demo(model: str | None, quiet: bool = False) -> str:
    if model is not None:
        return model
    if not quiet and not process_group.is_follower():
        print(_DEMO_NOTICE, file=sys.stderr)
    return str(DEMO_FOLDER)


def print_reply(llm: LLM, prompt: list[int], pieces: Iterable[str], model: str | None) -> None:
    """A person also sees the tag with which the prompt opened the reasoning."""
    for_a_person = model in (None, DEMO_NAME) or sys.stdout.isatty()
    reasons = for_a_person and llm.has_tokenizer and llm.detokenize(prompt[-1:]) == THINK
    print_stream(itertools.chain([THINK] if reasons else [], pieces))
