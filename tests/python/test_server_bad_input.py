"""Whatever is sent, the answer is a refusal that names the cause, and others are not harmed."""

import codecs
import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import servers
import texts
from servers import CHAT, CITY, COMPLETIONS, MESSAGES, WEATHER, error_message
from texts import assistant, user

HELLO = {"messages": [user("Hello")], "max_tokens": 2}
POSTS = [CHAT, COMPLETIONS, MESSAGES, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"]


def with_schema(schema, strict=True):
    named = {"name": "s", "schema": schema, "strict": strict}
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": named}}


@pytest.mark.parametrize("path", POSTS)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not JSON"),
        (b'{"messages": [', "not JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xe6\xb7"}', "not JSON in UTF-8"),
        (b'{"prompt": "\\ud800"}', "not JSON"),
        (b'{"temperature": NaN}', "not JSON"),
        ("{}".encode("utf-16"), "UTF-16"),
        (b'{"a": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "nested more than 200 deep"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_body_that_is_not_a_json_object(server, path, content, cause):
    assert cause in error_message(server.http.post(path, content=content))


def test_a_body_as_an_editor_saves_it(server):
    text = json.dumps(HELLO, indent=2).replace("\n", "\r\n")
    assert server.http.post(CHAT, content=codecs.BOM_UTF8 + text.encode()).status_code == 200


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_body_past_the_limit(server, path):
    chunks = [b" " * 2**20] * 17
    assert "16 MiB" in error_message(server.http.post(path, content=b"".join(chunks)), 413)
    assert "16 MiB" in error_message(server.http.post(path, content=iter(chunks)), 413)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "user"}]}, "content of messages[0]"),
        ({"messages": [{"content": "x"}]}, "messages.0.role: Field required"),
        ({"messages": [user([{"type": "image_url"}])]}, "only text, and cannot take this block"),
        ({"reasoning_effort": 0}, "reasoning_effort: "),
        ({"reasoning_effort": True}, "reasoning_effort: "),
        ({"max_tokens": -1}, "max_tokens"),
        ({"n": 129}, "n: Input should be less than or equal to 128"),
        ({"temperature": "hot"}, "temperature: Input should be a valid number"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"stream": 1}, "stream"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 4000}, "log-probab"),
        ({"logit_bias": {"486": 1}}, "outside the vocabulary"),
        ({"logit_bias": {"深": 1}}, "logit_bias"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"tools": [{"function": {"name": "a b"}}]}, "name of tools[0]"),
        ({"tool_choice": "required"}, "no function"),
        ({"tools": [WEATHER], "tool_choice": {"function": {"name": "深" * 99}}}, "one of tools"),
        ({"response_format": {"type": "json_schema"}}, "needs the field json_schema"),
    ],
)
def test_a_wrong_field_is_named(server, fields, cause):
    assert cause in server.refusal(CHAT, **HELLO | fields)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def chained(length):
    def link(index):
        return {"properties": {"a": {"$ref": f"#/$defs/{index + 1}"}}}

    return {"$ref": "#/$defs/0", "$defs": {i: link(i) for i in range(length)} | {length: {}}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "cannot be enforced"),
        ({"$ref": "#/$defs/absent"}, "cannot be enforced"),
        ({"$ref": "file:///absent.json"}, "cannot be enforced"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(" * 900 + ")" * 900}, "cannot be enforced"),
        ({"type": "string", "pattern": "(" * 50_000 + ")" * 50_000}, "too long"),
        ({"properties": dict.fromkeys(range(5_001), True)}, "more than 5000 properties"),
        (nested(150), "nested more than 100 deep"),
        (chained(50_000), "more than 20000 values"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_followed(server, schema, cause):
    assert cause in server.refusal(CHAT, **with_schema(schema))


@pytest.mark.parametrize(
    "schema",
    [
        chained(4_900),
        {"$ref": "#/$defs/0", "$defs": {i: {"$ref": f"#/$defs/{i + 1}"} for i in range(9_900)}},
        {"type": "object", "properties": {f"p{i}": {} for i in range(5_000)}},
        {"type": "object", "required": [f"p{i}" for i in range(5_000)]},
        {"enum": [f"v{i}" for i in range(19_000)]},
    ],
    ids=["objects", "references", "properties", "required", "enum"],
)
def test_the_largest_schemas_do_not_exhaust_the_stack(server, schema):
    fields = with_schema(schema) | {"reasoning_effort": "none", "max_tokens": 8}
    assert server.post(CHAT, **fields).status_code in (200, 400)


def test_a_recursive_schema_with_a_way_out_is_followed(server):
    tree = {"type": "object", "properties": {"left": {"$ref": "#"}}}
    reply = server.answer(CHAT, **with_schema(tree) | {"max_tokens": 20})
    assert reply["choices"][0]["message"]["content"].lstrip().startswith("{")


def test_a_refusal_shows_no_local_path(tmp_path):
    folder = texts.write_model(tmp_path / "tiny", chat_template="{{ raise_exception('no') }}")
    expected = "tiny/tokenizer_config.json: the chat template failed: no"
    with servers.serving(folder) as server:
        assert server.refusal(CHAT, **HELLO) == server.refusal(MESSAGES, **HELLO) == expected


def test_unknown_routes_and_methods(server):
    assert "/v1/nothing" in error_message(server.http.get("/v1/nothing"), 404)
    assert "GET" in error_message(server.http.get(MESSAGES), 405)


NUMBERS = dict.fromkeys(["max_tokens", "n", "seed", "top_k", "top_p", "min_p", "temperature"], 1)
NUMBERS |= dict.fromkeys(["presence_penalty", "frequency_penalty", "repetition_penalty"], 1)
NUMBERS |= {"logit_bias": {"5": 1}, "stop_token_ids": [5], "stop": ["x"], "stream": False}
CALL = {"id": "a", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
USE = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Oslo"}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "r"}]}
SOUND_BODIES = {
    CHAT: NUMBERS
    | with_schema(CITY)
    | {
        "messages": [
            user([{"type": "text", "text": "Hi"}]),
            assistant("") | {"reasoning": "r", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "r"},
        ],
        "tools": [{"type": "function", "function": WEATHER["function"] | {"strict": True}}],
        "tool_choice": "auto",
        "chat_template_kwargs": {"thinking": False, "thinking_mode": "chat"},
        "logprobs": True,
        "top_logprobs": 1,
    },
    COMPLETIONS: NUMBERS | {"prompt": [[5, 6], "x"], "echo": True, "logprobs": 1},
    MESSAGES: {
        "max_tokens": 1,
        "system": [{"type": "text", "text": "s"}],
        "messages": [user("Hi"), assistant([USE]), user([RESULT])],
        "tools": [{"name": "get_weather", "input_schema": CITY}],
        "tool_choice": {"type": "tool", "name": "get_weather"},
        "stop_sequences": ["x"],
    },
    "/detokenize": {"tokens": [5]},
}
EXTREMES = [None, True, -1, 0, 486, 2**31, -(2**63), 10**400, 1e38, -1e308, 1e-320, "", "深\0"]
EXTREMES += [[], [[]], {}, {"": None}]


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield [key]
        if isinstance(value[key], dict | list):
            yield from ([key, *place] for place in places_in(value[key]))


@pytest.mark.parametrize("path", SOUND_BODIES)
def test_extremes_in_every_field_beside_a_healthy_request(server, path):
    def replaced(place, value):
        inner = body = copy.deepcopy(SOUND_BODIES[path])
        for key in place[:-1]:
            inner = inner[key]
        inner[place[-1]] = value
        return body

    def attempt(body):
        response = server.post(path, **body)
        if response.status_code != 200:
            assert error_message(response), body
        return response

    server.answer(path, **SOUND_BODIES[path])
    places = places_in(SOUND_BODIES[path])
    bodies = [replaced(place, value) for place in places for value in EXTREMES]
    # A larger max_tokens is valid, and merely slow.
    bodies = [
        body for body in bodies if body.get("max_tokens") not in (None, 486, 2**31, 10**400)
    ] or bodies
    random.Random(0).shuffle(bodies)
    with ThreadPoolExecutor(4) as pool:
        attempts = pool.map(attempt, bodies)
        healthy = server.answer(CHAT, messages=[user("What is 418 + 267?")])
        assert {response.status_code for response in attempts} == {200, 400}
    assert healthy["choices"][0]["message"]["content"] == "The sum is 685."
    server.wait_until_idle()
