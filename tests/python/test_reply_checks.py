"""A finished reply is held to the keywords that no grammar enforces, and to its budget."""

import json

import pytest

import engines
import families
import servers
from abyssal._chat.composer import Conversation
from abyssal._chat.conformance import SlowCheckError, check_reply
from abyssal._chat.reply import Delta
from abyssal._runtime.llm import prompter_of
from abyssal._sandbox import pool
from servers import CHAT, MESSAGES
from texts import user

PAIR = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
SUM = [user("What is 418 + 267?")]


def held_to(schema, **fields):
    named = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return {"messages": SUM, "reasoning_effort": "none", "response_format": named} | fields


@pytest.mark.parametrize(
    ("schema", "kept", "broken"),
    [
        (PAIR, {"uniqueItems": False, "contains": {"const": 1}}, {"uniqueItems": True}),
        (PAIR, {"not": {"maxItems": 1}}, {"not": {"minItems": 1}}),
        ({"enum": ["ab"]}, {"pattern": "^(?!b)"}, {"pattern": "^(?!a)"}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_checked(server, schema, kept, broken):
    [choice] = server.answer(CHAT, **held_to(schema | kept))["choices"]
    assert json.loads(choice["message"]["content"]) in ([1, 1], "ab")
    response = server.post(CHAT, **held_to(schema | broken))
    assert (response.status_code, response.json()["error"]["code"]) == (400, "schema_violation")
    *chunks, last = server.events(CHAT, **held_to(schema | broken))
    assert last["error"]["code"] == "schema_violation"
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)


def test_json_that_is_cut_short_is_no_success(server):
    assert "not whole JSON" in server.refusal(CHAT, **held_to(PAIR, stop=","))
    [choice] = server.answer(CHAT, **held_to(PAIR, max_tokens=2))["choices"]
    assert choice["finish_reason"] == "length"


def test_a_call_that_breaks_its_schema_is_never_sent(server):
    schema = {
        "type": "object",
        "properties": {"a": PAIR | {"uniqueItems": True}},
        "required": ["a"],
    }
    fields = {"messages": SUM, "max_tokens": 200, "tools": [{"name": "f", "input_schema": schema}]}
    events = server.events(MESSAGES, tool_choice={"type": "any"}, **fields)
    assert "$.a" in events[-1]["error"]["message"]
    assert "tool_use" not in json.dumps(events)


@pytest.mark.parametrize("name", ["llamacpp-GLM-4.7-Flash.jinja", "qwen"])
def test_a_strict_tools_string_keeps_to_its_pattern(published_data, tmp_path, name):
    reply = ["<tool_call>", "f", "<arg_key>", "zip", "</arg_key>", "<arg_value>", "nine"]
    reply += ["</arg_value>", "</tool_call>"]
    template = families.published(published_data, name)
    llm = families.load(tmp_path, template, reply=reply if "GLM" in name else ())
    schema = {"properties": {"zip": {"type": "string", "pattern": "^[0-9]$"}}, "required": ["zip"]}
    tools = [{"name": "f", "parameters": schema, "strict": True}]
    keywords = {"tools": tools, "tool_choice": {"function": {"name": "f"}}, "thinking": False}
    if "GLM" in name:  # Its strings have no quotes, so only the check can tell.
        assert "'nine' does not match" in engines.refusal(llm.chat, SUM, 99, 0, **keywords)
    else:
        [call] = llm.chat(SUM, 99, 0, **keywords).message["tool_calls"]
        assert json.loads(call["function"]["arguments"])["zip"].isdigit()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.1}, "0.3", "0.35"),
        ({"type": "integer"}, "1.0", "1.5"),
        ({"pattern": r"^\p{L}+$"}, '"é"', '"1"'),
        ({"pattern": r"^\d[$]$"}, '"1$"', '"1$\\n"'),
        ({"format": "date-time"}, '"2024-02-29T10:00:00Z"', '"next tuesday"'),
        ({"format": "uri"}, '"https://a.example/b"', '"a b"'),
        ({"multipleOf": 0.01, "minimum": 0, "exclusiveMinimum": True}, "1e30", "-1"),
        ({"type": "string", "nullable": True}, "null", "1"),
        ({"format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"required": True, "$ref": "absent.json", "minProperties": 1}, '{"a": 1}', "{}"),
    ],
)
def test_the_check_is_exact(schema, good, bad):
    check_reply([Delta("content", good)], True, schema, {})
    assert "in the answer" in engines.refusal(
        check_reply, [Delta("content", bad)], True, schema, {}
    )


def test_a_check_that_never_ends_is_a_failure(monkeypatch):
    monkeypatch.setattr(pool, "_CPU_SECONDS", 0.3)
    monkeypatch.setattr("abyssal._chat.conformance._validators", pool.Pool("validate.py"))
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = {"$ref": "#/$defs/0", "$defs": doubling | {"60": {}}}
    with pytest.raises(SlowCheckError):
        check_reply([Delta("content", "1")], True, schema, {}, seconds=0.01)
    with pytest.raises(SlowCheckError):
        check_reply(
            [Delta("content", f'"{"a" * 40}!"')], True, {"pattern": "^(a|aa|a?a)+$"}, {}, 0.01
        )
    assert "ran for more" in engines.refusal(check_reply, [Delta("content", "1")], True, schema, {})


@pytest.mark.parametrize("special", [False, True])
def test_a_budget_holds_where_the_model_opens_its_own_reasoning(tmp_path, special):
    reply = ["<think>", "one", "two", "three", "</think>", "Yes"]
    families.write(tmp_path, families.QWEN_TEMPLATE, special, reply)
    with servers.serving(tmp_path) as server:
        fields = {"messages": [user("?")], "thinking_budget": 4, "stop": "s"}
        message = server.answer(CHAT, **fields)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("onetwo", "Ye")


def test_a_budget_does_not_cut_a_character(tmp_path):
    llm = families.load(tmp_path, families.QWEN_TEMPLATE)
    prompter = prompter_of(llm)
    allowed = prompter.constraint(prompter.prepare(Conversation(SUM, reasoning_budget=3)))
    masks = [allowed(token) for token in [None, *llm.tokenize("<think>深")]]
    assert [int.from_bytes(mask).bit_count() == 1 for mask in masks] == [False] * 4 + [True]


def test_a_special_token_may_be_a_stop_string(tmp_path):
    reply = ["<think>", "Hmm", "</think>", "Hello", "<|im_start|>", "More"]
    llm = families.load(tmp_path, families.QWEN_TEMPLATE, special=True, reply=reply)
    assert llm.generate("?", stop="<|im_start|>")[0].text == "<think>Hmm</think>Hello"
    stopped = llm.chat([user("?")], stop="o<|im_start|>")
    assert (stopped.text, stopped.message["content"]) == ("HmmHell", "Hell")
