"""What a chat template does with unusual conversations, found by rendering small ones."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from abyssal._errors import Error
from abyssal._text.template import ChatTemplate
from abyssal._text.v4_turns import RESULT

THINKING_SWITCHES = ("thinking", "enable_thinking")
_ON = dict.fromkeys(THINKING_SWITCHES, True)
_OFF = dict.fromkeys(THINKING_SWITCHES, False)
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_PROBE = "ProbingText"
_QUESTION = {"role": "user", "content": "Probing question"}
_ANSWER = {"role": "assistant", "content": "Probing answer"}
_RESULT = {"role": "tool", "tool_call_id": "0", "content": "Probing result"}


class Habits:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._efforts: dict[str, str] = {}

    @functools.cached_property
    def has_thinking_switch(self) -> bool:
        return self._render([_QUESTION], **_ON) != self._render([_QUESTION], **_OFF)

    @functools.cached_property
    def shows_first_system(self) -> bool:
        return _PROBE in self._render([{"role": "system", "content": _PROBE}, _QUESTION])

    @functools.cached_property
    def keeps_later_system(self) -> bool:
        """In its place. DeepSeek's move it to the start, and some then drop the first."""
        first, later = ({"role": "system", "content": f"{_PROBE}{n}"} for n in (1, 2))
        before, _, after = self._render([first, _QUESTION, later]).partition(_QUESTION["content"])
        return first["content"] in before and later["content"] in after

    @functools.cached_property
    def keeps_system_after_reply(self) -> bool:
        """In its place, where a user speaks next."""
        prompt = self._render(
            [_QUESTION, _ANSWER, {"role": "system", "content": _PROBE}, _QUESTION]
        )
        return _PROBE in prompt.partition(_ANSWER["content"])[2]

    @functools.cached_property
    def replies_after_reply(self) -> bool:
        """It opens a turn for an assistant who follows another."""
        closed = self._render([_QUESTION, _ANSWER], add_generation_prompt=False)
        return self._render([_QUESTION, _ANSWER]) != closed or not closed

    @functools.cached_property
    def forgets_reasoning_at(self) -> Literal["question", "result", "answer"] | None:
        """Where a turn's reasoning goes.

        That is when a user next speaks, when a user or a tool does, or as soon as it is answered.
        """
        answer = _ANSWER | {"reasoning_content": _PROBE}
        calling = answer | {"tool_calls": [_call("f")]}
        if _PROBE not in self._render([_QUESTION, answer], **_ON):
            return "answer" if _PROBE in self._render([_QUESTION, calling], **_ON) else None
        if _PROBE in self._render([_QUESTION, answer, _QUESTION], **_ON):
            return None
        looping = self._render([_QUESTION, calling, _RESULT], **_ON)
        return "result" if looping and _PROBE not in looping else "question"

    @functools.cached_property
    def keeps_reasoning_with_tools(self) -> bool:
        """That of every turn, if it is given any."""
        answer = _ANSWER | {"reasoning_content": _PROBE}
        return _PROBE in self._render([_QUESTION, answer, _QUESTION], tools=[_tool("f")], **_ON)

    @functools.cached_property
    def has_results_in_user_turns(self) -> bool:
        """Only V4's tags, which are not tokens, then tell a result from what a user says."""
        calling = _ANSWER | {"tool_calls": [_call("f")]}
        return RESULT + _RESULT["content"] in self._render([_QUESTION, calling, _RESULT])

    @functools.cached_property
    def shows_schema(self) -> bool:
        return _PROBE in self._render([_QUESTION], response_format={"title": _PROBE})

    @functools.cached_property
    def shows_developers_tools(self) -> bool:
        return _PROBE in self._render([_QUESTION | {"role": "developer", "tools": [_tool(_PROBE)]}])

    @functools.cached_property
    def end_of_answer(self) -> str:
        closed = self._render([_QUESTION, _ANSWER], add_generation_prompt=False)
        return closed.partition(_ANSWER["content"])[2]

    @functools.cached_property
    def shows_names(self) -> bool:
        return _PROBE in self._render([_QUESTION | {"name": _PROBE}])

    @functools.cached_property
    def drops_calls(self) -> bool:
        return self._drops(_ANSWER | {"tool_calls": [_call(_PROBE)]})

    def drops_role(self, role: str) -> bool:
        return self._drops({"role": role, "content": _PROBE})

    def nearest_effort(self, asked: str | int) -> str | int:
        """The next level up that the template names, if it takes `asked` for one higher still."""
        if not isinstance(asked, str) or asked not in _EFFORTS:
            return asked
        if asked not in self._efforts:
            named = [
                each for each in _EFFORTS[_EFFORTS.index(asked) :] if self._template.names(each)
            ]
            own, *others = (
                self._render([_QUESTION], reasoning_effort=each, **_ON) for each in [asked, *named]
            )
            self._efforts[asked] = named[0] if own in others[1:] else asked
        return self._efforts[asked]

    def preamble(self, variables: Mapping[str, Any]) -> str:
        """What it writes before a conversation that starts with a user's turn."""
        probe = {"role": "user", "content": _PROBE}
        closed = {**variables, "add_generation_prompt": False}
        later = self._render([_QUESTION, _ANSWER, probe], **closed).partition(_ANSWER["content"])[2]
        user_tag = later.removeprefix(self.end_of_answer).partition(_PROBE)[0]
        return self._render([probe], **closed).partition(_PROBE)[0].removesuffix(user_tag)

    def _drops(self, message: Mapping[str, Any]) -> bool:
        """In silence. A template that fails says why itself."""
        prompt = self._render([_QUESTION, message])
        return bool(prompt) and _PROBE not in prompt

    def _render(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._template.render(messages, arguments=variables)
        except Error:
            return ""


def _call(name: str) -> dict[str, Any]:
    return {"id": "0", "type": "function", "function": {"name": name, "arguments": {}}}


def _tool(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": "", "parameters": {}}}
