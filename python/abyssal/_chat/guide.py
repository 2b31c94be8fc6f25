"""Holds a reply to a JSON schema or to a tool call, token by token, with llguidance."""

import dataclasses
import json
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import llguidance

from abyssal._chat import schemas
from abyssal._chat.grammar import ANY_TEXT, Grammar, literal
from abyssal._chat.reply import ReplyFormat
from abyssal._chat.syntax import Syntax
from abyssal._chat.tagged_calls import DSML
from abyssal._chat.tools import Tool
from abyssal._errors import Error
from abyssal._text.tokenizer import Tokenizer
from abyssal._text.v32_format import END_THINK, THINK

_LONGEST_TOKEN = 256  # In bytes. llguidance panics on far longer ones, so they are ruled out.
_MAX_MESSAGE = 300
_NEWLINES = '("\\n" | "\\n\\n")?'
# The parser keeps about four items for each optional property that may come next.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=5 * schemas.MAX_PROPERTIES, verbose_errors=False
)
# Compiling recurses along references: schemas of the largest size need far more than a usual stack.
_STACK_BYTES = 512 << 20
_STACK_SIZE_LOCK = threading.Lock()


class Guide:
    """A compiled grammar, which any number of requests may follow."""

    def __init__(self, matcher: llguidance.LLMatcher, mask_bytes: int) -> None:
        self._matcher = matcher
        self._mask_bytes = mask_bytes

    def constraint(self) -> Callable[[int | None], bytes]:
        """For one request: takes its latest token, and gives the mask for the next."""
        matcher = self._matcher.deep_copy()

        def allowed(latest: int | None) -> bytes:
            if latest is not None:
                matcher.consume_token(latest)
            mask = matcher.compute_bitmask()
            _check(matcher, schemas.SCHEMA_FAILURE)
            return mask[: self._mask_bytes]

        return allowed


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
        self._mask_bytes = (size + 31) // 32 * 4

    def compile(self, format: ReplyFormat, schema: schemas.Schema | None, strict: bool) -> Guide:
        with ThreadPoolExecutor(1) as pool:
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    result = pool.submit(self._compile, format, schema, strict)
                finally:
                    threading.stack_size(usual)
            return result.result()

    def _compile(self, format: ReplyFormat, schema: schemas.Schema | None, strict: bool) -> Guide:
        grammar, syntax, offer = Grammar(schemas.Budget()), format.syntax, format.offer
        answers = []
        if schema is not None and not offer.required:
            _check_schema("the JSON schema", schema)
            grammar.budget.spend(schema)
            value = grammar.json(schema, strict)
            # Some faults show only at the value's first token, which may come long after admission.
            self._matcher(grammar.source(value), "the JSON schema")
            answers.append(f"{_NEWLINES} {value}")
        is_free = not answers and not offer.required
        if syntax is not None and offer.max_calls != 0:
            trials, offered = schemas.Budget(), offer.required or offer.tools.values()
            tools = [self._enforceable(syntax, tool, trials) for tool in offered]
            calls = syntax.rule(grammar, tools, repeats=offer.max_calls is None)
            if is_free:
                answers += [ANY_TEXT, f"{grammar.through(syntax.trigger)} {calls}"]
            else:
                lead = literal("\n\n") if syntax is DSML else _NEWLINES
                answers.append(f"{lead} {literal(syntax.trigger)} {calls}")

        reasoning = ""
        if format.reasoning == "open":
            reasoning = grammar.through(END_THINK)
        elif format.reasoning == "possible" and not is_free:
            reasoning = f"({literal(THINK)} {grammar.through(END_THINK)})?"
        source = grammar.source(f"{reasoning} {grammar.either(answers)}")
        return Guide(self._matcher(source, "the form of the reply"), self._mask_bytes)

    def _enforceable(self, syntax: Syntax, tool: Tool, budget: schemas.Budget) -> Tool:
        """Unless the tool is strict, a schema that cannot be compiled gives way to any object."""
        name = f"the schema of the tool {tool.name}"
        try:
            _check_schema(name, tool.parameters)
            self._matcher(_one_call(syntax, tool, Grammar(budget), name), name)
        except Error as error:
            if tool.strict or isinstance(error, schemas.TooLargeError):
                raise
            return dataclasses.replace(tool, parameters={})
        return tool

    def _matcher(self, source: str, name: str) -> llguidance.LLMatcher:
        grammar = llguidance.LLMatcher.grammar_from_lark(source)
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        trial = matcher.deep_copy()
        trial.compute_bitmask()
        _check(trial, f"{name} cannot be enforced")
        return matcher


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


def _check_schema(name: str, schema: object) -> None:
    schemas.check_size(name, schema)
    try:
        json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise Error(f"{name} must hold only JSON values: {error}") from None


def _check(matcher: llguidance.LLMatcher, consequence: str) -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0][:_MAX_MESSAGE]
        raise Error(f"{consequence}: {cause}")
