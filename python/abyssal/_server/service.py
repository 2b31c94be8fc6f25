"""The model as the routes see it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from abyssal import _core
from abyssal._chat.prompter import Prompt, Prompter, PromptTooLongError
from abyssal._completion import Logprobs
from abyssal._files import Folder
from abyssal._reader import Reader
from abyssal._request import make_request, set_prompt, stop_strings
from abyssal._server.admission import Admission
from abyssal._server.metrics import Metrics
from abyssal._server.pump import Pump

MAX_CHOICES = 128
MAX_COUNTED_TOKENS = 2**20  # For the routes that only tokenize, which may pass the context.


@dataclass
class Choice:
    """One sequence of a request."""

    request: _core.Request
    reader: Reader
    prompt_logprobs: list[Logprobs] = field(default_factory=list)


class Service:
    def __init__(
        self,
        engine: _core.Engine,
        folder: Folder,
        name: str,
        max_queue: int,
        ranks: _core.Ranks | None,
    ) -> None:
        self._engine = engine
        self._folder = folder
        self.name = name
        self.started = int(time.time())
        self.prompter = Prompter(folder, engine.info)
        self.pump = Pump(engine, ranks)
        self.admission = Admission(engine.info.max_sequences + max_queue)
        self.metrics = Metrics(self.pump, self.admission)
        self.longest_prompt = self.prompter.max_context - 1
        # A damaged tokenizer should stop the start, and not fail each request.
        _ = self.prompter.tokenizer, self.prompter.template

    def without_paths(self, message: str) -> str:
        """Where the model lies on this machine is not for clients to know."""
        return message.replace(str(self._folder), self.name)

    def choices(
        self,
        prompts: Sequence[Prompt],
        count: int,
        max_tokens: int | None,
        sampling: Mapping[str, object],
    ) -> list[Choice]:
        """`count` checked requests for each prompt. `sampling` is as for `LLM.generate`."""
        keywords = dict(sampling)
        temperature = keywords.pop("temperature", None)
        ignore_eos = keywords.pop("ignore_eos", False)
        seed = keywords.get("seed")
        stops = stop_strings(keywords.get("stop"))
        if max_tokens is not None:  # Agents ask for more than any context holds.
            max_tokens = min(max_tokens, self.prompter.max_context)

        choices = []
        for prompt in prompts:
            if len(prompt.tokens) > self.longest_prompt:
                raise PromptTooLongError(len(prompt.tokens), self.longest_prompt)
            for index in range(count):
                if isinstance(seed, int):
                    keywords["seed"] = (seed + index) % 2**64
                request = make_request(max_tokens, temperature, ignore_eos, keywords)
                set_prompt(request, prompt, self.prompter)
                if index == 0:
                    self._engine.check(request)
                choices.append(Choice(request, Reader(self.prompter, prompt, stops)))
        return choices
