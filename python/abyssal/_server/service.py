"""The model as the routes see it."""

import contextlib
import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from abyssal import _core
from abyssal._chat.constraint import Constraint
from abyssal._chat.length import check_length
from abyssal._chat.prompter import Prompt, Prompter
from abyssal._models.files import Folder
from abyssal._runtime.reader import Reader
from abyssal._runtime.request import make_request, set_prompt, stop_strings
from abyssal._server.admission import Admission
from abyssal._server.engine_thread import EngineThread
from abyssal._server.errors import ApiError
from abyssal._server.health import Health
from abyssal._server.lanes import Lanes
from abyssal._server.metrics import Metrics
from abyssal._server.visit import Visit

MAX_CHOICES = 128
MAX_COUNTED_TOKENS = 2**20  # For the routes that only tokenize, which may pass the context.


@dataclass
class Choice:
    """One sequence of a request."""

    request: _core.Request
    reader: Reader
    constraint: Constraint | None
    prompt_logprobs: Sequence[_core.Logprobs] = ()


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
        self.engine_thread = EngineThread(engine, ranks, self.without_paths)
        self.health = Health(self.engine_thread)
        self.admission = Admission(engine.info.max_sequences + max_queue)
        self.metrics = Metrics(self.engine_thread, self.admission)
        # By the bytes of a body, and by the characters of a request's schemas.
        self.prompting = Lanes("prompting", {32 << 10: 4, 2 << 20: 2})
        self.compiling = Lanes("compiling", {16 << 10: 2, 128 << 10: 1})
        self.checking = Lanes("checking", {0: 4})
        self._visits: set[Visit] = set()
        self._refusal: ApiError | None = None
        # A damaged tokenizer should stop the start, and not fail each request.
        _ = self.prompter.tokenizer, self.prompter.template

    @contextlib.contextmanager
    def visit(self) -> Iterator[Visit]:
        self._visits.add(visit := Visit())
        if self._refusal is not None:
            visit.interrupt(self._refusal)
        try:
            yield visit
        finally:
            self._visits.remove(visit)
            visit.end()

    def close(self, error: ApiError) -> None:
        """Ends every request, wherever it has got to, and any that comes later."""
        self._refusal = error
        for visit in self._visits:
            visit.interrupt(error)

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
        stops = stop_strings(keywords.get("stop"))
        markers = self.prompter.markers(stops)
        if max_tokens is not None:  # Agents ask for more than any context holds.
            max_tokens = min(max_tokens, self.prompter.max_context)
        common = make_request(max_tokens, temperature, ignore_eos, keywords)

        choices = []
        for prompt in prompts:
            check_length(prompt.tokens, self.prompter.longest_prompt)
            first = copy.copy(common)
            set_prompt(first, prompt)
            self._engine.check(first)
            for index in range(count):
                request = copy.copy(first)
                if (seed := first.sampling.seed) is not None:
                    request.sampling.seed = (seed + index) % 2**64
                if constraint := self.prompter.constraint(prompt):
                    request.constrain(constraint)
                reader = Reader(self.prompter, prompt, stops, markers)
                choices.append(Choice(request, reader, constraint))
        return choices
