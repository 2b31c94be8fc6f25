"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from abyssal._chat.prompter import Conversation
from abyssal._chat.scanner import Delta
from abyssal._chat.tools import make_offer
from abyssal._completion import Logprobs
from abyssal._errors import Error
from abyssal._server.bodies import Fields, Items, Thinking
from abyssal._server.exchange import Plan
from abyssal._server.openai_common import (
    ChoicesWriter,
    CompletionBody,
    TopCount,
    check_logprob_count,
)
from abyssal._server.service import Choice, Service
from abyssal._server.system_text import without_billing_line

_CHUNK = "chat.completion.chunk"


class _Part(Fields):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


class _Function(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(Fields):
    id: str | None = None
    function: _Function


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_Call] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"content"})
        if not self.tool_calls:
            message.pop("tool_calls", None)
        if isinstance(self.content, list):
            message["content"] = "\n".join(part.text or part.refusal for part in self.content)
        elif self.content is not None or self.role == "assistant":
            message["content"] = self.content or ""
        if self.role in ("system", "developer") and "content" in message:
            message |= {"role": "system", "content": without_billing_line(message["content"])}
        return message


class _NamedSchema(Fields):
    schema_: Annotated[dict[str, Any], Field(alias="schema")] = {}  # noqa: RUF012
    strict: bool = False


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def schema_to_follow(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise Error('a response_format of type "json_schema" needs the field json_schema')
        return self.json_schema.schema_


class ConversationBody(Fields):
    messages: Items[Message]
    tools: Items[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    reasoning_effort: str | None = None
    thinking: Thinking | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        arguments = dict(self.chat_template_kwargs)
        if self.reasoning_effort not in (None, "none"):
            arguments.setdefault("reasoning_effort", self.reasoning_effort)
        named = self.response_format.json_schema
        return Conversation(
            [message.for_template() for message in self.messages],
            make_offer(self.tools, self.tool_choice, self.parallel_tool_calls),
            self.response_format.schema_to_follow(),
            strict_schema=named is not None and named.strict,
            thinking=self._thinks(),
            continue_final_message=self.continue_final_message,
            template_args=arguments,
        )

    def _thinks(self) -> bool | None:
        """Clients have DeepSeek's switch, vLLM's or OpenAI's."""
        if self.thinking is not None:
            return self.thinking.is_on
        for name in ("thinking", "enable_thinking"):
            if isinstance(switch := self.chat_template_kwargs.get(name), bool):
                return switch
        return None if self.reasoning_effort is None else self.reasoning_effort != "none"


class Body(ConversationBody, CompletionBody):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0


def plan(service: Service, body: Body) -> Plan:
    prompt = service.prompter.prepare(body.conversation(), service.longest_prompt)
    sampling = body.sampling() | {"logprobs": body.top_logprobs if body.logprobs else None}
    max_tokens = body.max_completion_tokens or body.max_tokens
    choices = service.choices([prompt], body.n, max_tokens, sampling)
    check_logprob_count(service, choices)
    return Plan(choices, _Writer(service, body, choices), body.stream)


class _Writer(ChoicesWriter):
    def __init__(self, service: Service, body: Body, choices: Sequence[Choice]) -> None:
        super().__init__(service, body, choices, "chatcmpl")
        self._calls = [0] * len(choices)
        self._tokens_written = [0] * len(choices)

    def token(self, index: int, deltas: list[Delta]) -> str:
        choice, start = self._choices[index], self._tokens_written[index]
        changes = [self._change(index, delta) for delta in deltas]
        chunks = []
        if len(self._generated(choice)) == 1:
            chunks.append(self._change_chunk(index, {"role": "assistant", "content": ""}))
        if choice.reader.finished:
            changes.append({})
        for change in changes:
            # Tokens that gave no text, such as tags, are reported with the next that does.
            extras = self._logprobs(choice, start) | self._token_ids(choice, start)
            if not change:
                extras["finish_reason"] = _finish_reason(choice)
            chunks.append(self._change_chunk(index, change, extras))
            start = self._tokens_written[index] = len(self._generated(choice))
        return "".join(chunks)

    def end(self) -> str:
        return self._end(_CHUNK)

    def whole(self) -> dict[str, Any]:
        choices = [
            {
                "index": index,
                "message": _with_both_names(choice.reader.completion.message or {}),
                "logprobs": None,
                "finish_reason": _finish_reason(choice),
            }
            | self._logprobs(choice, 0)
            | self._token_ids(choice, 0)
            for index, choice in enumerate(self._choices)
        ]
        return self._whole("chat.completion", choices)

    def _change(self, index: int, delta: Delta) -> dict[str, Any]:
        if delta.kind == "reasoning":
            return _with_both_names({"reasoning_content": delta.text})
        if delta.kind == "content":
            return {"content": delta.text}
        call: dict[str, Any] = {"function": {"arguments": delta.text}}
        if delta.kind == "call":
            call_id = f"{self._choices[index].reader.call_id}{self._calls[index]}"
            function = {"name": delta.text, "arguments": ""}
            call = {"id": call_id, "type": "function", "function": function}
            self._calls[index] += 1
        return {"tool_calls": [{"index": self._calls[index] - 1} | call]}

    def _change_chunk(
        self, index: int, change: dict[str, Any], extras: dict[str, Any] | None = None
    ) -> str:
        plain = {"index": index, "delta": change, "logprobs": None, "finish_reason": None}
        return self._chunk(_CHUNK, plain | (extras or {}))

    def _logprobs(self, choice: Choice, start: int) -> dict[str, Any]:
        steps = choice.reader.completion.logprobs[start:]
        return {"logprobs": {"content": list(map(self._step, steps))}} if steps else {}

    def _step(self, step: Logprobs) -> dict[str, Any]:
        best = [self._entry(*pair) for pair in step.best]
        return self._entry(step.token_id, step.logprob) | {"top_logprobs": best}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        spelled = self._bytes_of(token)
        return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": [*spelled]}


def _with_both_names(message: dict[str, Any]) -> dict[str, Any]:
    """Some clients read `reasoning_content`, and others `reasoning`."""
    reasoning = message.get("reasoning_content")
    return message if reasoning is None else message | {"reasoning": reasoning}


def _finish_reason(choice: Choice) -> str | None:
    completion = choice.reader.completion
    has_calls = "tool_calls" in (completion.message or {})
    reason = completion.finish_reason
    return "tool_calls" if has_calls and reason == "stop" else reason
