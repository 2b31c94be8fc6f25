"""Grades a trained model in the engine, on operands, codes and cities that it never saw."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import abyssal
from abyssal._text import tags, v32_format
from tasks import Conversation, Tasks

FORMATS = (("auto", "auto"), ("q4", "q8"))
_FILLER = 28
_LONGEST_REPLY = 120


@dataclass
class Grade:
    accuracy: float
    """The share of conversations with every reply, its reasoning aside, right to the letter."""
    acceptance: list[float]
    """Of the first draft of a step, of the second where the first stood, and so on."""


def draw_exams(folder: Path, count: int) -> dict[str, list[Conversation]]:
    tasks = Tasks(seed=0, held_out=True)
    llm = abyssal.LLM(folder)
    least_distance = 4 * json.loads((folder / "config.json").read_bytes())["index_topk"]

    def distant_recall() -> Conversation:
        while True:
            conversation = tasks.recall(_FILLER, oldest=True)
            *question, answer = conversation.messages
            after_the_code = v32_format.render(question).partition(answer["content"])[2]
            if len(llm.tokenize(after_the_code)) > least_distance:
                return conversation

    draws: dict[str, Callable[[], Conversation]] = {
        "sums": tasks.addition,
        "recall": distant_recall,
        "tools": tasks.tool_use,
        "anything else": tasks.anything_else,
    }
    return {name: [draw() for _ in range(count)] for name, draw in draws.items()}


def grade(llm: abyssal.LLM, exam: list[Conversation]) -> Grade:
    owners, prompts, answers = [], [], []
    for index, conversation in enumerate(exam):
        for at, message in enumerate(conversation.messages):
            if message["role"] != "assistant":
                continue
            arguments = {"tools": conversation.tools, "thinking": True}
            owners.append(index)
            prompts.append(
                llm.apply_chat_template(conversation.messages[:at], template_args=arguments)
            )
            written = v32_format.render(conversation.messages[: at + 1])
            answers.append(_after_reasoning(written).removesuffix(tags.EOS))

    replies = llm.generate(prompts, _LONGEST_REPLY)
    failed = {
        owner
        for owner, reply, answer in zip(owners, replies, answers, strict=True)
        if _after_reasoning(reply.text) != answer
    }
    acceptance = []
    for place in range(max(len(reply.drafts) for reply in replies)):
        counts = [reply.drafts[place] for reply in replies if len(reply.drafts) > place]
        acceptance.append(sum(c.accepted for c in counts) / sum(c.checked for c in counts))
    return Grade(1 - len(failed) / len(exam), acceptance)


def _after_reasoning(text: str) -> str:
    return text.rpartition(tags.END_THINK)[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=300, help="conversations for each task")
    arguments = parser.parse_args()
    exams = draw_exams(arguments.folder, arguments.count)
    for weights, cache in FORMATS:
        llm = abyssal.LLM(arguments.folder, weights, cache, draft_tokens=3)
        print(f"weights {weights}, cache {cache}")
        for name, exam in exams.items():
            result = grade(llm, exam)
            accepted = " ".join(f"{share:.1%}" for share in result.acceptance)
            print(f"  {name}: {result.accuracy:.1%} right, drafts accepted {accepted}", flush=True)


if __name__ == "__main__":
    main()
