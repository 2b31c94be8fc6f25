"""Holds a reply to a JSON schema or to a tool call, token by token, with llguidance."""

import contextlib
import dataclasses
import functools
import json
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import llguidance

from abyssal._chat import schemas
from abyssal._chat.conformance import NonconformingReplyError, check_reply
from abyssal._chat.grammar import ANY_TEXT, Grammar, literal
from abyssal._chat.reply import Delta, ReplyFormat
from abyssal._chat.syntax import Syntax
from abyssal._chat.tagged_calls import Dsml
from abyssal._chat.tools import Tool
from abyssal._errors import Error
from abyssal._text.tags import END_THINK, THINK
from abyssal._text.tokenizer import Tokenizer

_LONGEST_TOKEN = 256  # In bytes. llguidance panics on far longer ones, so they are ruled out.
_MAX_MESSAGE = 300
_NEWLINES = '("\\n" | "\\n\\n")?'
# The parser keeps about four items for each optional property that may come next.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=5 * schemas.MAX_PROPERTIES, verbose_errors=False
)
# Compiling recurses along references and properties, which can need far more than a usual stack.
_STACK_BYTES, _STACK_BYTES_PER_VALUE = 8 << 20, 24 << 10
_STACK_SIZE_LOCK = threading.Lock()
_SLOW_COMPILE_SECONDS, _SLOW_MASK_SECONDS = 0.5, 0.02


class Guide:
    """The form of a reply, which any number of sequences may follow once it is compiled."""

    is_slow = False
    """Its masks take long, by the time that they or its compilation have taken."""

    def __init__(
        self,
        compiler: "GuideCompiler",
        format: ReplyFormat,
        schema: schemas.Schema | None,
        strict: bool,
    ) -> None:
        offer = format.offer
        self._schema = None if offer.required else schema
        self._needs_call = bool(offer.required)
        self._tools: dict[str, schemas.Schema] = {}  # Those that a call must follow in full.
        self._values = 0  # Of the largest schema.
        self.size = 0
        """Of its schemas, in characters."""
        if self._schema is not None:
            self._measure("the JSON schema", self._schema)
        tools = offer.required or offer.tools.values() if format.syntax else ()
        sound = [self._sound(tool) for tool in tools]
        self._compile = functools.partial(compiler.compile, format, sound, self._schema, strict)

    def compile(self) -> None:
        with ThreadPoolExecutor(1) as pool:
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(_STACK_BYTES + _STACK_BYTES_PER_VALUE * self._values)
                try:
                    result = pool.submit(lambda: (self._compile(), time.thread_time()))
                finally:
                    threading.stack_size(usual)
            (self._matcher, self._first_mask), seconds = result.result()
        self.is_slow = seconds > _SLOW_COMPILE_SECONDS

    def follower(self) -> Callable[[int | None], bytes]:
        """For one sequence: takes its latest token, and gives the mask for the next."""
        own_matcher = functools.cache(lambda: self._matcher.deep_copy())

        def allowed(latest: int | None) -> bytes:
            if latest is None:
                return self._first_mask
            started, matcher = time.thread_time(), own_matcher()
            matcher.consume_token(latest)
            mask = matcher.compute_bitmask()
            self.is_slow |= time.thread_time() - started > _SLOW_MASK_SECONDS
            _check(matcher, schemas.SCHEMA_FAILURE)
            return mask

        return allowed

    def check(self, deltas: Sequence[Delta], is_whole: bool, seconds: float) -> None:
        """Raises unless the reply keeps to its schemas, in the keywords that no grammar has too."""
        if self._needs_call and is_whole and all(delta.kind != "call" for delta in deltas):
            raise NonconformingReplyError("it has no valid call, though one is required")
        check_reply(deltas, is_whole, self._schema, self._tools, seconds)

    def _sound(self, tool: Tool) -> Tool:
        """Unless the tool is strict, a schema that is too large gives way to any object."""
        if tool.parameters is None:
            return tool
        if tool.strict or self._needs_call:
            self._tools[tool.name] = tool.parameters
        try:
            self._measure(f"the schema of the tool {tool.name}", tool.parameters)
        except Error:
            if tool.strict or not _is_json(tool.parameters):
                raise
            return dataclasses.replace(tool, parameters={})
        return tool

    def _measure(self, name: str, schema: object) -> None:
        self._values = max(self._values, schemas.check_size(name, schema))
        if not _is_json(schema):
            raise Error(f"{name} must hold only JSON values")
        self.size += len(json.dumps(schema))


class GuideCompiler:
    def __init__(
        self, tokenizer: Tokenizer, size: int, stop_ids: Sequence[int], markers: Collection[int]
    ) -> None:
        """`size` is the model's vocabulary, and `markers` the special tokens that count as text."""
        if not stop_ids:
            raise Error("the model has no stop token, so its reply cannot be held to a schema")
        vocabulary = _Vocabulary(tokenizer, size, stop_ids, markers)
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(vocabulary), eos_token=list(stop_ids)
        )

    def compile(
        self,
        format: ReplyFormat,
        tools: Sequence[Tool],
        schema: schemas.Schema | None,
        strict: bool,
    ) -> tuple[llguidance.LLMatcher, bytes]:
        """With the mask of the first token."""
        grammar, syntax, offer = Grammar(schemas.Budget()), format.syntax, format.offer
        answers = []
        if schema is not None:
            grammar.budget.spend(schema)

            # Some faults show only at the value's first token, which may come long after admission.
            def source_of(form: schemas.Schema) -> str:
                alone = Grammar(schemas.Budget())
                return alone.source(alone.json(form, strict))

            form = self._enforceable("the JSON schema", schema, strict, source_of)
            answers.append(f"{_NEWLINES} {grammar.json(form, strict)}")
        is_free = not answers and not offer.required
        if syntax is not None:
            trials = schemas.Budget()
            tools = [self._enforceable_tool(syntax, tool, trials) for tool in tools]
            calls = syntax.rule(grammar, tools, repeats=offer.max_calls is None)
            if is_free:
                answers += [ANY_TEXT, f"{grammar.through(syntax.trigger)} {calls}"]
            else:
                lead = literal("\n\n") if isinstance(syntax, Dsml) else _NEWLINES
                answers.append(f"{lead} {literal(syntax.trigger)} {calls}")

        reasoning = ""
        if format.reasoning == "open":
            reasoning = grammar.through(END_THINK)
        elif format.reasoning == "possible" and not is_free:
            reasoning = f"({literal(THINK)} {grammar.through(END_THINK)})?"
        # Where nothing is required, the model may stop without ending the thought.
        unclosed = f" | {ANY_TEXT}" if is_free and reasoning else ""
        source = grammar.source(f"{reasoning} {grammar.either(answers)}{unclosed}")
        return self._matcher(source, "the form of the reply")

    def _enforceable_tool(self, syntax: Syntax, tool: Tool, budget: schemas.Budget) -> Tool:
        """Unless the tool is strict, a schema that cannot be compiled gives way to any object."""
        if tool.parameters is None:
            return tool
        name = f"the schema of the tool {tool.name}"

        def source_of(form: schemas.Schema) -> str:
            changed = dataclasses.replace(tool, parameters=form)
            return _one_call(syntax, changed, Grammar(budget), name)

        try:
            form = self._enforceable(name, tool.parameters, tool.strict, source_of)
        except Error as error:
            if tool.strict or isinstance(error, schemas.TooLargeError):
                raise
            form = {}
        return dataclasses.replace(tool, parameters=form)

    def _enforceable(
        self,
        name: str,
        schema: schemas.Schema,
        strict: bool,
        source_of: Callable[[schemas.Schema], str],
    ) -> schemas.Schema:
        """The schema or, unless `strict`, as much of it as compiles."""
        failures = []
        for form in [schema] if strict else _ever_looser(schema):
            try:
                self._matcher(source_of(form), name)
                return form
            except schemas.TooLargeError:
                raise
            except Error as error:
                failures.append(error)
        raise failures[0]

    def _matcher(self, source: str, name: str) -> tuple[llguidance.LLMatcher, bytes]:
        grammar = llguidance.LLMatcher.grammar_from_lark(source)
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        mask = matcher.compute_bitmask()
        _check(matcher, f"{name} cannot be enforced")
        return matcher, mask


class _Vocabulary:
    """A tokenizer as llguidance takes it. No grammar matches what is listed as special."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, size: int, stop_ids: Sequence[int], markers: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = stop_ids[0]
        self.tokens = (tokenizer.token_bytes + [b""] * size)[:size]
        hidden = {token for token, added in tokenizer.added.items() if added.special}
        self._special = (hidden - set(markers)) | set(stop_ids)
        self._special |= {
            token for token, text in enumerate(self.tokens) if not 0 < len(text) <= _LONGEST_TOKEN
        }
        self.special_token_ids = sorted(token for token in self._special if token < size)
        for token in self.special_token_ids:
            self.tokens[token] = b"<special %d>" % token
        self._of_byte = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes | str) -> list[int]:
        """Text that a grammar forces gets its usual tokens, unless those would not spell it."""
        data = text.encode() if isinstance(text, str) else text
        tokens = self._tokenizer.encode(data.decode(errors="replace"))
        is_known = all(token < len(self.tokens) for token in tokens)
        if is_known and b"".join(self.tokens[token] for token in tokens) == data:
            return tokens
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]


def _one_call(syntax: Syntax, tool: Tool, grammar: Grammar, name: str) -> str:
    try:
        return grammar.source(syntax.rule(grammar, [tool], repeats=False))
    except Error as error:
        raise type(error)(f"{name} cannot be enforced: {error}") from None


def _ever_looser(schema: schemas.Schema) -> Iterator[schemas.Schema]:
    yield schema
    for is_dropped in (_is_foreign_pattern, schemas.is_detail):
        looser = schemas.without(schema, is_dropped)
        if isinstance(looser, Mapping) and looser != schema:
            yield (schema := looser)


def _is_foreign_pattern(key: str, value: object) -> bool:
    """Such as one that looks ahead."""
    if key not in ("pattern", "patternProperties"):
        return False
    alone = {"type": "string" if key == "pattern" else "object", key: value}
    return bool(llguidance.LLMatcher.validate_grammar(json.dumps(alone)))


def _is_json(value: object) -> bool:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return bool(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    return False


def _check(matcher: llguidance.LLMatcher, consequence: str) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:_MAX_MESSAGE]
        raise Error(f"{consequence}: {cause}")
