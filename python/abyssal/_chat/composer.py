"""Writes a conversation as a prompt's text, so that the model sees all of it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from abyssal import _arguments
from abyssal._chat import history, turns
from abyssal._chat.dialect import Dialect, find_dialect, tools_passage
from abyssal._chat.escaping import Escaper
from abyssal._chat.habits import THINKING_SWITCHES, Habits
from abyssal._chat.history import Message
from abyssal._chat.reply import ReplyFormat
from abyssal._chat.tools import Offer
from abyssal._errors import Error
from abyssal._text.tags import END_THINK, THINK
from abyssal._text.template import ChatTemplate
from abyssal._text.tokenizer import Tokenizer

_MAX_OTHER_ROLES = 16


@dataclass(frozen=True)
class Conversation:
    messages: object
    offer: Offer = field(default_factory=lambda: Offer({}))
    json_schema: object = None
    strict_schema: bool = True
    """Refuse a schema with keywords that cannot be enforced."""
    thinking: bool | None = None
    reasoning_effort: str | int | None = None
    """Unless a switch says otherwise, "none" turns thinking off, and any other turns it on."""
    reasoning_budget: int | None = None
    """In tokens, with the closing tag."""
    kept_turns: int | None = 1
    """How many of the latest turns show their reasoning. None is all."""
    continue_final_message: bool = False
    template_args: object = None
    parse_special_tokens: bool = False


class Composer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._habits = Habits(template)
        self._escaper = Escaper(tokenizer)
        self._can_think = any(token.content == THINK for token in tokenizer.added.values())

    def compose(
        self, checked: list[Message], conversation: Conversation
    ) -> tuple[list[str], ReplyFormat]:
        """The prompt in parts, which are encoded apart, and what to look for in its reply.

        `checked` is what `checked_messages` made of the conversation's messages.
        """
        variables = self._variables(conversation)
        messages = self._messages(checked, conversation)
        if not conversation.parse_special_tokens:
            joined = map(history.with_joined_parts, messages)
            plain = (turns.without_result_tags(message, self._habits) for message in joined)
            messages = list(map(self._escaper.escape_message, plain))
            variables = self._escaper.escape(variables)
        messages = self._arranged(messages, variables, conversation)

        text = self._render(messages, variables, conversation)
        if conversation.continue_final_message:
            thought = messages[-1].get("reasoning_content") or ""
            begun = messages[-1]["content"] or (thought if text.endswith(thought) else "")
            tail = text[-len(begun) - len(THINK + "\n") :]
        else:
            text += self._end_of_thinking(text) if variables.get("thinking") is False else ""
            tail = text.rstrip()[-len(END_THINK) :]
        dialect = self._dialect if conversation.offer.may_call else None
        syntax = dialect.syntax if dialect else None
        is_json = conversation.json_schema is not None
        format = ReplyFormat(self._reasoning_after(tail), syntax, conversation.offer, is_json)
        return self._escaper.split(_arguments.text("the conversation", text)), format

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        given = {} if conversation.template_args is None else conversation.template_args
        if not isinstance(given, Mapping):
            raise _arguments.wrong("template_args", "a dict", given)
        variables = dict(given)
        # Each family knows only one of the switches.
        effort = conversation.reasoning_effort
        implied = None if effort is None else effort != "none"
        switches = [conversation.thinking, *map(given.get, THINKING_SWITCHES), implied]
        if isinstance(switch := next((each for each in switches if each is not None), None), bool):
            variables |= dict.fromkeys(THINKING_SWITCHES, switch)
        if effort is not None and effort != "none":
            variables.setdefault("reasoning_effort", self._habits.nearest_effort(effort))
        if conversation.json_schema is not None and self._habits.shows_schema:
            variables.setdefault("response_format", conversation.json_schema)
        if conversation.offer.may_call:
            if self._dialect is None:
                raise Error("the model's chat template has no tool calls of a known syntax")
            whole = self._dialect.needs_whole_tools
            variables["tools"] = [tool.definition(whole) for tool in conversation.offer.listed]
        return variables

    def _messages(self, checked: list[Message], conversation: Conversation) -> list[Message]:
        """Each in the form that the template takes."""
        messages = [history.in_usual_terms(message, self._habits) for message in checked]
        roles = {message["role"] for message in messages} - {"system", "user", "assistant"}
        has_calls = any(message.get("tool_calls") is not None for message in messages)
        if (has_calls or "tool" in roles) and self._dialect is not None:
            is_open = conversation.continue_final_message
            messages = history.in_dialect(messages, self._dialect, is_open)
            roles.discard("tool")
        elif has_calls and self._habits.drops_calls:
            raise Error("the model's chat template cannot show the tool calls in the messages")
        if len(roles) > _MAX_OTHER_ROLES:
            raise Error(f"the messages have more than {_MAX_OTHER_ROLES} unusual roles")
        for role in sorted(roles):
            if self._habits.drops_role(role):
                raise _arguments.wrong("each role", "one that the chat template shows", role)
        if any(message.get("name") for message in messages) and not self._habits.shows_names:
            messages = list(map(history.with_speaker, messages))
        return messages

    def _arranged(
        self, messages: list[Message], variables: dict[str, Any], conversation: Conversation
    ) -> list[Message]:
        offer = conversation.offer
        if offer.may_call and self._dialect and not self._dialect.describes_tools:
            passage = tools_passage(self._dialect.syntax, variables["tools"])
            messages = turns.with_system_text(messages, passage)
        if offer.unavailable:
            names = self._escaper.escape(", ".join(offer.unavailable))
            messages = turns.with_system_text(messages, f"These tools are not available: {names}.")
        messages = turns.with_notes_in_place(messages, self._habits)
        wants_reply = variables.get(
            "add_generation_prompt", not conversation.continue_final_message
        )
        return turns.with_turns_opened(messages, self._habits, bool(wants_reply))

    def _render(
        self, messages: list[Message], variables: dict[str, Any], conversation: Conversation
    ) -> str:
        """A span that is rendered alone keeps its reasoning, as it did when it was the last."""
        is_open = conversation.continue_final_message
        spans = turns.reasoning_spans(messages, conversation.kept_turns, self._habits)
        has_tools = variables.get("tools") or any(each.get("tools") for each in messages)
        if len(spans) == 1 or (has_tools and self._habits.keeps_reasoning_with_tools):
            return self._template.render(messages, is_open, variables)
        later: dict[str, Any] = variables | ({"tools": []} if variables.get("tools") else {})
        texts = [self._past_span(span, later) for span in spans[1:-1]]
        texts.append(self._template.render(spans[-1], is_open, later))
        preamble = self._habits.preamble(later)
        first = self._past_span(spans[0], variables)
        return first + "".join(text.removeprefix(preamble) for text in texts)

    def _past_span(self, span: list[Message], variables: dict[str, Any]) -> str:
        *before, last = span
        is_answer = last["role"] == "assistant" and "tool_calls" not in last
        if not (before and is_answer and self._habits.forgets_reasoning_at == "answer"):
            return self._template.render(span, False, variables | {"add_generation_prompt": False})
        prompt = self._template.render(before, False, variables | {"add_generation_prompt": True})
        thought = THINK + (last.get("reasoning_content") or "") + END_THINK
        answer: str = history.with_joined_parts(last)["content"] + self._habits.end_of_answer
        return prompt.removesuffix(END_THINK).removesuffix(THINK) + thought + answer

    def _end_of_thinking(self, text: str) -> str:
        """What skips the reasoning where the template has no switch for it, as R1's has none."""
        if text.endswith(THINK + "\n"):
            return f"\n{END_THINK}\n\n"
        if text.endswith(THINK):
            return END_THINK
        if text.rstrip().endswith(END_THINK) or not self._can_think:
            return ""
        return "" if self._habits.has_thinking_switch else THINK + END_THINK

    def _reasoning_after(self, tail: str) -> Literal["open", "possible", "none"]:
        if tail.rfind(THINK) > tail.rfind(END_THINK):
            return "open"
        return "possible" if END_THINK not in tail and self._can_think else "none"

    @functools.cached_property
    def _dialect(self) -> Dialect | None:
        return find_dialect(self._template)
