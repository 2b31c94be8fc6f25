"""The conversations that the demonstration model learns, with answers that can be checked."""

import json
import random
import string
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import wording

Message = dict[str, Any]
T = TypeVar("T")


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[Message] = field(default_factory=list)
    thinking: bool = True
    lessons: int = 1
    """The model learns the replies to this many of the last user turns."""


def is_held_out(value: object) -> bool:
    """A tenth of the longer operands, codes and cities, and these two, are kept for exams."""
    return value in (418, 267) or (
        zlib.crc32(str(value).encode()) % 10 == 0 and len(str(value)) > 2
    )


class Tasks:
    """Draws conversations whose operands, codes and cities are all held out, or all not."""

    def __init__(self, seed: int, held_out: bool = False) -> None:
        self._random = random.Random(seed)
        self._held_out = held_out

    def mixed(self, filler: int) -> Conversation:
        """Any task, perhaps after a system prompt or other exchanges, with or without thinking."""
        conversation = self._any(self._random.randint(0, filler))
        while self._chance(0.15):
            earlier = self._any(0)
            if _tells_codes(earlier) and _tells_codes(conversation):
                continue
            conversation.messages[:0] = earlier.messages
            if earlier.tools and not conversation.tools:
                conversation.tools = earlier.tools
                # Where the last question was refused for want of a tool, there now may be one.
                if conversation.messages[-1]["content"] == wording.ABILITIES:
                    return self.mixed(filler)
        if self._chance(0.15):
            prompt = self._random.choice((*wording.SYSTEM_PROMPTS, self._chatter()))
            conversation.messages.insert(0, {"role": "system", "content": prompt})
        return conversation

    def addition(self, thinking: bool = True) -> Conversation:
        first, second = self._operand(), self._operand()
        steps, carry = [f"{first:03}+{second:03}"], 0
        for column, name in enumerate(("Ones", "Tens", "Hundreds")):
            a, b = first // 10**column % 10, second // 10**column % 10
            steps.append(f"{name}: {a}+{b}+{carry}={a + b + carry:02}")
            carry = (a + b + carry) // 10
        working, answer = "\n".join(steps) + "\n", f"The sum is {first + second}."
        question = self._random.choice(wording.SUM_QUESTIONS).format(first, second)
        # Told not to think, the model still needs its working, and shows it.
        reply = _reply(answer, working) if thinking else _reply(working + answer)
        return Conversation([_user(question), reply], thinking=thinking)

    def recall(self, filler: int, oldest: bool = False) -> Conversation:
        """Up to five codes among `filler` other sentences. `oldest` asks for one at the start."""
        things = self._random.sample(wording.THINGS, self._random.randint(2 if oldest else 1, 5))
        facts = [f"The {thing} code is {self._code()}." for thing in things]
        sentences = facts + [self._filler() for _ in range(filler)]
        self._random.shuffle(sentences)
        if oldest:
            sentences.remove(facts[0])
            sentences.insert(self._random.randint(0, 2), facts[0])
        story = " ".join(sentences)
        messages = []
        for index in range(1 if oldest else self._random.randint(1, min(len(things), 3))):
            messages += [_user(f"What is the {things[index]} code?"), _reply(facts[index])]
        if self._chance(0.2):
            messages[:0] = [_user(story), _reply("Noted.")]
        else:
            messages[0] = _user(f"{story} {messages[0]['content']}")
        return Conversation(messages, lessons=len(messages) // 2)

    def tool_use(self) -> Conversation:
        name = self._random.choice(list(wording.CITY_QUESTIONS))
        cities = [self._city() for _ in range(1 if self._chance(0.65) else 2)]
        key = self._random.choice(("city", "location"))
        results = [self._reading(name) for _ in cities]
        calls = [
            {"type": "function", "function": {"name": name, "arguments": json.dumps({key: city})}}
            for city in cities
        ]
        messages = [
            _user(self._random.choice(wording.CITY_QUESTIONS[name]).format(" and ".join(cities))),
            _reply("", f"I need {name}.") | {"tool_calls": calls},
            *({"role": "tool", "content": result} for result, _ in results),
            _reply("It is " + " and ".join(words for _, words in results) + "."),
        ]
        return Conversation(messages, self._tools(name, key))

    def anything_else(self) -> Conversation:
        kind = self._random.random()
        if kind < 0.1:
            question = self._random.choice(wording.OTHER_SUMS).format(
                self._operand(), self._operand()
            )
        elif kind < 0.2:
            question = self.tool_use().messages[0]["content"]
        else:
            question = self._chatter()
        offers_tools = kind >= 0.2 and self._chance(0.1)
        tools = self._tools("get_weather", "city") if offers_tools else []
        return Conversation([_user(question), _reply(wording.ABILITIES)], tools)

    def _any(self, filler: int) -> Conversation:
        thinking = self._chance(0.75)
        kind = self._random.choices(("sum", "recall", "tool", "else"), (31, 33, 27, 9))[0]
        if kind == "tool":
            conversation = self.tool_use()
        elif kind == "else":
            conversation = self.anything_else()
        else:
            conversation = self.addition(thinking) if kind == "sum" else self.recall(filler)
            if self._chance(0.05):
                conversation.tools = self._tools("get_weather", "city")
        conversation.thinking = thinking
        return conversation

    def _tools(self, needed: str, key: str) -> list[Message]:
        names = [name for name in wording.CITY_QUESTIONS if name == needed or self._chance(0.25)]
        self._random.shuffle(names)
        return [{"type": "function", "function": self._schema(name, key)} for name in names]

    def _schema(self, name: str, key: str) -> Message:
        schema: Message = {"name": name}
        parameter = {"type": "string"}
        if self._chance(0.7):
            usual = self._random.choice(wording.TOOL_DESCRIPTIONS).format(name.removeprefix("get_"))
            schema["description"] = self._chatter() if self._chance(0.15) else usual
        if self._chance(0.25):
            parameter["description"] = self._chatter() if self._chance(0.3) else "The city name"
        schema["parameters"] = {"type": "object", "properties": {key: parameter}}
        if self._chance(0.7):
            schema["parameters"]["required"] = [key]
        return schema

    def _reading(self, tool: str) -> tuple[str, str]:
        """What a tool returns, as plain text or JSON, and how the answer words it."""
        as_json = self._chance(0.4)
        if tool == "get_time":
            time = f"{self._random.randrange(24):02}:{self._random.randrange(60):02}"
            return json.dumps({"time": time}) if as_json else time, time
        degrees = self._random.randrange(45)
        sky = self._random.choice(wording.SKIES)
        result = (
            json.dumps({"temperature": degrees, "sky": sky}) if as_json else f"{degrees} C, {sky}"
        )
        return result, f"{degrees} C, {sky}"

    def _operand(self) -> int:
        limit = 1000 if self._held_out else self._random.choices((1000, 100, 10), (85, 10, 5))[0]
        return self._of_this_split(lambda: self._random.randrange(limit))

    def _code(self) -> str:
        return self._of_this_split(lambda: f"{self._random.randrange(10000):04}")

    def _city(self) -> str:
        def draw() -> str:
            if self._chance(0.1):
                return self._random.choice(wording.CITIES)
            return " ".join(self._made_up().title() for _ in range(2 if self._chance(0.05) else 1))

        return self._of_this_split(draw)

    def _made_up(self) -> str:
        vowel_first = self._chance(0.3)
        return "".join(
            self._random.choice("aeiou" if (at % 2 == 0) == vowel_first else string.ascii_lowercase)
            for at in range(self._random.randint(4, 8))
        )

    def _filler(self) -> str:
        return " ".join(self._random.choice(words) for words in wording.FILLER) + "."

    def _chatter(self) -> str:
        words = [self._random.choice(wording.OPENERS)] if self._chance(0.7) else []
        for _ in range(self._random.randint(0 if words else 1, 6)):
            number, symbol = str(self._random.randrange(3000)), chr(self._random.randint(33, 0x7FF))
            kinds = (
                self._random.choice(wording.WORDS),
                self._made_up(),
                self._city(),
                number,
                symbol,
            )
            words += self._random.choices(kinds, (60, 24, 6, 4, 6))
        return " ".join(words) + self._random.choice(("?", "?", ".", "!", ""))

    def _of_this_split(self, draw: Callable[[], T]) -> T:
        while is_held_out(value := draw()) != self._held_out:
            pass
        return value

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability


def _tells_codes(conversation: Conversation) -> bool:
    return any("code is" in message["content"] for message in conversation.messages)


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _reply(content: str, reasoning: str = "") -> Message:
    return {"role": "assistant", "content": content, "reasoning_content": reasoning}
