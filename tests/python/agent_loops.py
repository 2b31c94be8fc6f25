"""The conversations that agents have with a scripted model, live or as they were recorded."""

import itertools
import json
import re
from pathlib import Path

from servers import MESSAGES

RECORDINGS = Path(__file__).parents[1] / "golden" / "agents"

QUESTION, FOLLOW_UP = "Print a word.", "And once more?"
WEATHER_QUESTION = "What is the weather in Oslo?"
ANSWER, LAST_ANSWER = "That went well.", "Nothing is left to do."
COMMAND = "expr 6000 + 4242"  # Only a shell that ran it can give its cue.
PATCH = "*** Begin Patch\n*** Add File: word.txt\n+abyss\n*** End Patch\n"

_ENDING = {FOLLOW_UP: LAST_ANSWER}
_WEATHER = {WEATHER_QUESTION: [("get_weather", {"city": "Oslo"})], "mild in Oslo": ANSWER} | _ENDING
# For each loop, the model's replies in order, by their cues.
LOOPS = {
    "codex": {QUESTION: [("exec_command", {"cmd": COMMAND})], "10242": ANSWER} | _ENDING,
    # For a model that it knows, Codex has a custom tool, and a search for those in namespaces.
    "codex-as-gpt": {
        QUESTION: [("apply_patch", {"input": PATCH})],
        "A word.txt": [("tool_search", {"query": "resume agent", "limit": 1})],
        "can now be called": [("multi_agent_v1.resume_agent", {"id": "nobody"})],
        "invalid agent id": ANSWER,
    },
    "claude-code": {QUESTION: [("Bash", {"command": COMMAND})], "10242": ANSWER} | _ENDING,
    "openai-agents": _WEATHER,
    "pydantic-ai": _WEATHER,
}

_PROSE = {"text", "content", "output", "instructions", "description", "system", "definition"}
_BILLING = "x-anthropic-billing-header:"
_OF_THE_MACHINE = {"client_metadata", "metadata", "classifier_context", "prompt_cache_key"}


def check_turns(stage, loop):
    """The model gave each reply in order, and read none of a turn twice but for its last page."""
    turns = stage.turns()
    assert len(turns) == len(LOOPS[loop])
    for turn, reply in zip(turns, LOOPS[loop].values(), strict=True):
        assert turn["reply"].endswith(reply if isinstance(reply, str) else stage.write_calls(reply))
    for earlier, later in itertools.pairwise(turns):
        assert later["prompt"].startswith(earlier["prompt"] + earlier["reply"])
    for (prompt, _, generated), (_, cached, _) in itertools.pairwise(stage.counts()):
        assert cached >= (prompt + generated - 1) // stage.page * stage.page


def recorded(loop):
    return list(map(json.loads, (RECORDINGS / f"{loop}.jsonl").read_text().splitlines()))


def record(loop, requests):
    """Without the agent's prose, which is not ours. Equal texts stay equal, and no others."""
    own = re.compile(rf"Thought \d\.|{ANSWER}")
    numbers = {}

    def filler(text):
        if not text or text in LOOPS[loop] or own.fullmatch(text):
            return text
        start = f"{_BILLING} " if text.startswith(_BILLING) else ""
        cues = "".join(f" {cue}" for cue in LOOPS[loop] if cue in text)
        return f"{start}Text {numbers.setdefault(text, len(numbers))}.{cues}"

    def scrubbed(value, key=""):
        if isinstance(value, list):
            return [scrubbed(each, key) for each in value]
        if isinstance(value, dict):
            return {name: scrubbed(each, name) for name, each in value.items()}
        return filler(value) if isinstance(value, str) and key in _PROSE else value

    with open(RECORDINGS / f"{loop}.jsonl", "w") as file:
        for request in requests:
            if request["path"] != f"{MESSAGES}/count_tokens":
                body = scrubbed(request["body"])
                body |= {name: type(body[name])() for name in _OF_THE_MACHINE & body.keys()}
                print(json.dumps(request | {"body": body}, separators=(",", ":")), file=file)
