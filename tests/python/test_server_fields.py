"""A field that changes what the model sees or writes is honoured or refused, and never dropped."""

import json

import pytest

from servers import CHAT, CITY, COMPLETIONS, MESSAGES, WEATHER
from texts import assistant, user

SUM = [user("What is 418 + 267?")]
COUNT = f"{MESSAGES}/count_tokens"
USE = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": ""}
LOOK = {"name": "look", "input_schema": CITY}
TOTAL = {"properties": {"total": {"enum": [685]}}, "required": ["total"], "type": "object"}


def text(content):
    return {"type": "text", "text": content}


def message_of(server, **fields):
    return server.answer(CHAT, **{"messages": SUM, "max_tokens": 150} | fields)["choices"][0][
        "message"
    ]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"functions": [WEATHER["function"]]}),
        (CHAT, {"tools": [WEATHER, {"type": "custom", "custom": {"name": "run"}}]}),
        (CHAT, {"tools": [{"type": "web_search"}]}),
        (CHAT, {"tools": [WEATHER, {"name": "get_weather"}]}),
        (CHAT, {"structured_outputs": {"regex": "a+"}}),
        (CHAT, {"messages": [*SUM, assistant(None) | {"function_call": {"name": "f"}}]}),
        (CHAT, {"add_generation_prompt": False}),
        (CHAT, {"modalities": ["audio"]}),
        (CHAT, {"json_schema": TOTAL, "guided_json": CITY}),
        *((path, {"grammar": 'root ::= "a"'}) for path in (CHAT, COMPLETIONS)),
        *((path, {"min_tokens": 5}) for path in (CHAT, COMPLETIONS)),
        (COMPLETIONS, {"response_format": {"type": "json_object"}}),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}),
        (MESSAGES, {"tools": [{"type": "computer_20250124", "name": "computer"}]}),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        (MESSAGES, {"messages": [user([{"type": "hologram"}])]}),
        (MESSAGES, {"context_management": {"edits": [{"type": "forget_20270101"}]}}),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_cannot_be_honoured_is_refused(server, path, fields):
    usual = {"messages": SUM, "prompt": "a", "max_tokens": 1}
    server.answer(path, **usual)
    server.refusal(path, **usual | fields)


def test_a_value_that_changes_nothing_passes(server):
    neutral = {"functions": [], "grammar": "", "typical_p": 1.0, "mirostat": 0, "best_of": 1}
    assert message_of(server, **neutral) == message_of(server)


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
def test_a_thread_is_refused_in_the_form_that_the_sdk_recovers_from(server, path):
    response = server.post(path, messages=SUM, max_tokens=1, thread={"type": "create"})
    assert response.status_code == 400
    assert response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}


def looping(result):
    return {"messages": [*SUM, assistant([USE]), user([RESULT | result])]}


@pytest.mark.parametrize(
    ("without", "fields"),
    [
        ({}, {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
        ({}, {"tools": [{"type": "text_editor_20250728", "name": "edit"}]}),
        ({}, {"tools": [{"type": "memory_20250818", "name": "memory"}]}),
        ({"tools": [LOOK]}, {"tools": [LOOK | {"input_examples": [{"city": "Oslo"}]}]}),
        ({"tools": [LOOK]}, {"tools": [LOOK, {"type": "web_fetch_20250910", "name": "web_fetch"}]}),
        (looping({}), looping({"is_error": True})),
        (looping({}), looping({"status": "failed"})),
        (looping({}), looping({"content": [{"type": "tool_reference", "tool_name": "absent"}]})),
        (looping({}), looping({"content": [{"type": "hologram"}]})),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_these_reach_the_prompt(server, without, fields):
    before, after = (server.answer(COUNT, **{"messages": SUM} | each) for each in (without, fields))
    assert after["input_tokens"] > before["input_tokens"]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "source": "", "title": "", "content": [text("Fact.")]},
        {
            "type": "document",
            "source": {"type": "text", "media_type": "text/plain", "data": "Fact."},
        },
        {"type": "document", "source": {"type": "content", "content": [text("Fact.")]}},
    ],
)
def test_a_block_that_holds_text_is_that_text(server, block):
    assert server.answer(COUNT, messages=[user([block])]) == server.answer(
        COUNT, messages=[user("Fact.")]
    )


def test_tools_come_and_go_in_the_messages(server):
    def change(kind, tool):
        return [*SUM, {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}]

    schema = CITY | {"properties": {"city": {"enum": ["Lima"]}}}
    added = {"type": "tool_definition", "definition": {"name": "late", "input_schema": schema}}
    fields = {"tools": [LOOK], "max_tokens": 200}
    forced = {"type": "tool", "name": "late"}
    reply = server.answer(
        MESSAGES, messages=change("addition", added), tool_choice=forced, **fields
    )
    assert [(each["name"], each["input"]) for each in reply["content"]] == [
        ("late", {"city": "Lima"})
    ]
    removed = change("removal", {"type": "tool_reference", "name": "look"})
    server.refusal(MESSAGES, messages=removed, tool_choice={"type": "any"}, **fields)


def test_a_note_for_one_turn_is_gone_in_the_next(server):
    def count(*notes):
        return server.answer(COUNT, messages=[*SUM, *notes, assistant("685"), user("So?")])

    note = {"role": "system", "content": "Be brief."}
    assert count(note | {"clear_at": "next_user_message"}) == count() != count(note)


def test_a_prompt_that_an_edit_would_shorten_is_too_long(server):
    def edits(tokens):
        trigger = {"type": "input_tokens", "value": tokens}
        return {"edits": [{"type": "clear_tool_uses_20250919", "trigger": trigger}]}

    fields = {"messages": SUM, "max_tokens": 1}
    server.answer(MESSAGES, context_management=edits(1000), **fields)
    assert "prompt is too long" in server.refusal(MESSAGES, context_management=edits(3), **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": TOTAL}},
        {"guided_json": TOTAL},
        {"json_schema": TOTAL},
        {"response_format": {"type": "json_object", "schema": TOTAL}},
    ],
)
def test_other_servers_ways_to_give_a_schema(server, fields):
    assert json.loads(message_of(server, **fields)["content"]) == {"total": 685}


@pytest.mark.parametrize("flag", ["prefix", "partial"])
def test_a_last_message_can_be_marked_to_be_continued(server, flag):
    begun = assistant("418+267\nOnes: 8") | {flag: True}
    reply = message_of(server, messages=[*SUM, begun], reasoning_effort="none")
    assert reply["content"].startswith("+7+0=15\n")


def test_earlier_reasoning_can_be_kept(server):
    messages = [*SUM, assistant("685") | {"reasoning_content": "Carry one."}, user("So?")]
    for is_cleared in (True, False):
        thinking = {"type": "enabled", "clear_thinking": is_cleared}
        tokens = server.answer("/tokenize", messages=messages, thinking=thinking)["tokens"]
        assert ("Carry" in server.answer("/detokenize", tokens=tokens)["prompt"]) != is_cleared


def test_a_seed_of_minus_one_is_a_random_one(server):
    fields = {"seed": -1, "temperature": 50, "max_tokens": 12, "ignore_eos": True}
    assert message_of(server, **fields) != message_of(server, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 8}},
        {"thinking_token_budget": 8},
        {"reasoning": {"max_tokens": 8}},
        {"thinking_budget": 8, "guided_json": TOTAL},
    ],
)
def test_reasoning_ends_at_its_budget(server, fields):
    reply = server.answer(CHAT, messages=SUM, max_tokens=40, **fields)
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 8
    message = reply["choices"][0]["message"]
    assert message["reasoning_content"] == "418+267"
    assert message["content"]


def test_anthropics_budget_holds_and_a_large_one_changes_nothing(server):
    def thought(**budget):
        thinking = {"type": "enabled"} | budget
        return server.answer(MESSAGES, messages=SUM, max_tokens=150, thinking=thinking)["content"]

    assert thought(budget_tokens=8)[0]["thinking"] == "418+267"
    assert thought(budget_tokens=100) == thought()
