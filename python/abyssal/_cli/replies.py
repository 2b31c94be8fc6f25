"""What `generate` and `chat` share: the default model, and how a reply is timed and shown."""

import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from abyssal._cli.flags import SamplingFlags
from abyssal._cli.output import print_stream, print_warning
from abyssal._models.loading import DEMO_FOLDER, DEMO_NAME
from abyssal._progress import progress_bar
from abyssal._runtime import process_group
from abyssal._runtime.llm import LLM, info_of
from abyssal._runtime.stream import Stream, is_ready, step
from abyssal._text.tags import THINK

_DEMO_NOTICE = (
    "This is a tiny demonstration model. For a real one, name it: "
    "abyssal chat deepseek-ai/DeepSeek-V2-Lite-Chat --weights q4"
)
_LONG_PROMPT = 128  # Tokens. One step can take minutes, so their bar does not wait for it.


def model_or_demo(model: str | None, quiet: bool = False) -> str:
    if model is not None:
        return model
    if not quiet and not process_group.is_follower():
        print_warning(_DEMO_NOTICE)
    return str(DEMO_FOLDER)


class Reply:
    """A stream with a clock, and with a progress bar until its first token."""

    def __init__(self, llm: LLM, stream: Stream) -> None:
        self.completion = stream.completion
        self._llm = llm
        self._stream = stream
        self.started = self._first = self._last = time.perf_counter()

    def pieces(self, cached: int = 0, is_stopped: Callable[[], bool] = bool) -> Iterator[str]:
        """The text of each step. `cached` is how much of the prompt is likely to be reused."""
        with self._stream as stream:
            self._read_prompt(cached, is_stopped)
            self._first = self._last = time.perf_counter()
            while not is_stopped() and (piece := next(stream, None)) is not None:
                while is_ready(stream):
                    piece += next(stream)
                self._last = time.perf_counter()
                yield piece

    @property
    def prefill_seconds(self) -> float:
        return self._first - self.started

    @property
    def decode_seconds(self) -> float:
        return self._last - self._first

    @property
    def decode_rate(self) -> float | None:
        steps = len(self.completion.token_ids) - 1  # The first token came from the prompt's step.
        return steps / self.decode_seconds if steps > 0 else None

    @property
    def context_used(self) -> int:
        return len(self.completion.prompt_token_ids) + len(self.completion.token_ids)

    def why_cut(self, sampling: SamplingFlags) -> str | None:
        """A sentence, if the model had more to say. With --ignore-eos it always has."""
        if self.completion.finish_reason != "length" or sampling.ignore_eos:
            return None
        if len(self.completion.token_ids) == sampling.max_tokens:
            return f"The reply was cut short by --max-tokens {sampling.max_tokens}."
        return f"The reply was cut short: it filled {describe_context(self._llm)}."

    def _read_prompt(self, cached: int, is_stopped: Callable[[], bool]) -> None:
        total = len(self.completion.prompt_token_ids) - cached
        with progress_bar("Reading the prompt", at_once=total >= _LONG_PROMPT) as report:
            for done in itertools.count(0, info_of(self._llm).step_tokens):
                if is_ready(self._stream) or is_stopped():
                    return
                if report:
                    report(min(done, total), total)
                step(self._stream)


def describe_context(llm: LLM) -> str:
    if llm.max_context < (longest := info_of(llm).architecture.max_positions):
        return f"the context of {llm.max_context} tokens (--max-context allows up to {longest})"
    return f"the model's whole context of {longest} tokens"


def print_reply(llm: LLM, prompt: list[int], pieces: Iterable[str], model: str | None) -> None:
    """A person also sees the tag with which the prompt opened the reasoning."""
    for_a_person = model in (None, DEMO_NAME) or sys.stdout.isatty()
    reasons = for_a_person and llm.has_tokenizer and llm.detokenize(prompt[-1:]) == THINK
    # With the first piece, since until then the progress bar has the line.
    tags = itertools.chain([THINK] if reasons else [], itertools.repeat(""))
    print_stream(tag + piece for tag, piece in zip(tags, pieces, strict=False))
