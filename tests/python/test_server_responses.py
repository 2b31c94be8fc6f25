"""OpenAI's Responses API, against a model that says what each test wants."""

import json

import httpx
import openai
import pydantic
import pytest

import scripted
import servers
from abyssal._server import store
from responses_api import checked_events, contents, respond
from servers import CHAT, CITY, RESPONSES, error_message
from texts import assistant, user

BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
THINKING = {"reasoning": {"effort": "low"}}
WEATHER = {"type": "function", "name": "get_weather", "parameters": CITY}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+!"}
SHOUT = {"type": "custom", "name": "shout", "format": GRAMMAR}
SKY = {"type": "namespace", "name": "sky", "description": "Look up.", "tools": [WEATHER, SHOUT]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
OSLO = {"city": "Oslo"}
CALL = {"type": "function_call", "call_id": "a", "name": "get_weather", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "a", "output": "mild"}
IMAGE = {"type": "input_image", "image_url": "data:,"}
HASTY = """
from abyssal._server import bodies, exchange
from abyssal._server.apis import responses, responses_output
exchange.KEEP_ALIVE_SECONDS, responses_output.SILENCES_FOR_AN_EVENT = 0.01, 2
responses.MAX_BYTES, responses.MAX_ITEMS = 100_000, 50
"""


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    flags = ("--api-key", "one", "--api-key", "two", "--max-context", 8192)
    folder = tmp_path_factory.mktemp("stage")
    with scripted.staging(folder, "v3.2", *flags, prelude=HASTY) as running:
        running.server.http.headers["authorization"] = "Bearer one"
        yield running


@pytest.fixture
def server(stage):
    stage.script({"": "Héllo 深."})
    return stage.server


def prompt_of(stage, **body):
    respond(stage.server, max_output_tokens=1, **body)
    return stage.turns()[-1]["prompt"]


def outputs_for(response):
    calls = [item for item in response["output"] if "call_id" in item]
    return [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": f"Result {index}."}
        for index, call in enumerate(calls)
    ]


@BOTH_WAYS
def test_an_answer_is_that_of_a_chat(stage, server, stream):
    fields = {"instructions": "Be brief.", "metadata": {"a": "b"}, "temperature": 0.5} | THINKING
    response = respond(server, stream, input="Hi?", **fields)
    assert contents(response) == [("reasoning", "Thought 0."), ("message", "Héllo 深.")]
    assert (response["status"], response["model"]) == ("completed", "model")
    assert fields.items() <= response.items()

    messages = [{"role": "system", "content": "Be brief."}, user("Hi?")]
    chat = server.answer(CHAT, messages=messages, reasoning_effort="low")["usage"]
    assert stage.turns()[0] == stage.turns()[1]
    usage = response["usage"]
    assert usage["input_tokens"] == chat["prompt_tokens"]
    assert usage["output_tokens"] == chat["completion_tokens"]
    assert usage["total_tokens"] == chat["total_tokens"]
    assert usage["output_tokens_details"] == chat["completion_tokens_details"]
    counted = server.openai("one").responses.input_tokens.count(
        input="Hi?", instructions="Be brief.", **THINKING
    )
    assert counted.input_tokens == usage["input_tokens"]


@BOTH_WAYS
def test_a_reply_that_is_cut_short_is_incomplete(server, stream):
    response = respond(server, stream, input="Hi?", max_output_tokens=3, **THINKING)
    assert contents(response) == [("reasoning", "Tho")]
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


@BOTH_WAYS
def test_an_empty_reply_is_a_message(stage, stream):
    stage.script({"": ""})
    assert contents(respond(stage.server, stream, input="Hi?")) == [("message", "")]


@BOTH_WAYS
def test_every_kind_of_tool_is_called_and_comes_back_as_it_was_written(stage, stream):
    text = {"input": 'a "b"\n\\c'}
    calls = [("get_weather", OSLO), ("shout", text), ("sky.get_weather", OSLO), ("sky.shout", text)]
    stage.script({"Hi?": calls, "Result 3.": "Fine."})
    fields = {"tools": [WEATHER, SHOUT, SKY, {"type": "web_search"}]} | THINKING
    first = respond(stage.server, stream, input="Hi?", **fields)
    assert contents(first)[1:] == 2 * [
        ("function_call", json.dumps(OSLO)),
        ("custom_tool_call", text["input"]),
    ]
    names = [(call.get("namespace"), call["name"]) for call in first["output"][1:]]
    assert names == [(space, name) for space in (None, "sky") for name in ("get_weather", "shout")]
    assert first["tools"] == fields["tools"]

    results = outputs_for(first)[::-1]
    respond(stage.server, stream, input=[user("Hi?"), *first["output"], *results], **fields)
    last = respond(stage.server, input=results, previous_response_id=first["id"], **fields)
    opening, sent, stored = stage.turns()
    assert sent == stored
    assert sent["prompt"].startswith(opening["prompt"] + opening["reply"])
    assert sent["prompt"].index("Result 0.") < sent["prompt"].index("Result 3.")
    assert last["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"]
    for shown in ("Look up.", "[a-z]+!", "not available: web_search"):
        assert shown in opening["prompt"]


def test_tools_in_an_opening_item_are_listed_and_later_ones_stay_in_place(stage):
    stage.script({"": [("shout", {"input": "a"})]})
    usual = SKY | {"name": "functions", "description": "", "tools": [SHOUT]}
    added = {"type": "additional_tools", "role": "developer", "tools": [usual]}
    listed = prompt_of(stage, input="Hi?", tools=[SHOUT])
    assert prompt_of(stage, input=[added, user("Hi?")]) == listed

    before = prompt_of(stage, input="Hi?", tools=[WEATHER]).partition("Hi?")[0]
    [call] = respond(stage.server, input=[user("Hi?"), added], tools=[WEATHER])["output"]
    assert (call["namespace"], call["name"]) == ("functions", "shout")
    assert stage.turns()[-1]["prompt"].startswith(before)


def test_a_deferred_tool_is_shown_once_a_search_finds_it(stage):
    stage.script({"Hi?": [("tool_search", {"query": "sky"})], "now be": [("get_weather", OSLO)]})
    deferred = WEATHER | {"defer_loading": True}
    first = respond(stage.server, True, input="Hi?", tools=[SEARCH, deferred])
    [search] = first["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "sky"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [deferred]}
    fields = {"tools": [SEARCH, deferred], "previous_response_id": first["id"]}
    assert respond(stage.server, input=[found], **fields)["output"][0]["name"] == "get_weather"
    assert "get_weather" not in stage.turns()[0]["prompt"]
    assert "get_weather" in prompt_of(stage, input="Hi?", tools=[SHOUT, deferred])


def test_a_choice_of_tools_is_kept(stage):
    stage.script({"": [("shout", {"input": "a"}), ("shout", {"input": "b"})]})
    fields = {"input": "Hi?", "tools": [WEATHER, SHOUT]}
    shout = {"type": "custom", "name": "shout"}
    assert len(respond(stage.server, **fields)["output"]) == 2
    assert len(respond(stage.server, parallel_tool_calls=False, **fields)["output"]) == 1
    assert "shout" not in prompt_of(stage, tool_choice="none", **fields)
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [shout]}
    assert prompt_of(stage, tool_choice=allowed, **fields) == prompt_of(
        stage, input="Hi?", tools=[SHOUT]
    )
    stage.script({"": [("shout", {"input": "a"})]})
    forced = respond(stage.server, tool_choice=shout, **fields)
    assert contents(forced) == [("custom_tool_call", "a")]
    # The grammar allows no token of this script.
    other = {"type": "function", "name": "get_weather"}
    assert stage.server.post(RESPONSES, tool_choice=other, **fields).status_code == 400


def test_the_sdk_parses_a_structured_reply(stage):
    class Place(pydantic.BaseModel):
        city: str

    stage.script({"": json.dumps(OSLO)})
    client, fields = stage.server.openai("one").responses, {"model": "", "text_format": Place}
    assert client.parse(input="Hi?", **fields).output_parsed == Place(**OSLO)
    with client.stream(input="Hi?", **fields, **THINKING) as stream:
        assert stream.get_final_response().output_parsed == Place(**OSLO)


def test_a_failure_ends_the_stream_and_is_not_stored(stage):
    stage.script({"": "[1, 1]"})
    schema = {"type": "array", "uniqueItems": True}
    body = {
        "input": "Hi?",
        "text": {"format": {"type": "json_schema", "name": "a", "schema": schema}},
    }
    assert stage.server.post(RESPONSES, **body).json()["error"]["code"] == "schema_violation"
    *_, error, failed = checked_events(stage.server.post(RESPONSES, stream=True, **body))
    assert error["code"] == "schema_violation"
    assert failed["response"]["error"]["message"] == error["message"]
    error_message(stage.server.http.get(f"{RESPONSES}/{failed['response']['id']}"), 404)
    with pytest.raises(openai.APIError, match="schema"):
        list(stage.server.openai("one").responses.create(model="", stream=True, **body))


def test_silence_is_filled_with_events(stage):
    stage.script({"": "Late."}, wait=0.3)
    kinds = [
        e["type"] for e in checked_events(stage.server.post(RESPONSES, input="?", stream=True))
    ]
    assert kinds.count("response.in_progress") > 1


@pytest.mark.parametrize(
    ("reasoning", "update", "thinks"),
    [
        ({}, None, False),
        ({"summary": "auto"}, None, True),
        ({"summary": "auto", "effort": "none"}, None, False),
        ({"effort": "none"}, "high", True),
    ],
)
def test_what_turns_reasoning_on(stage, server, reasoning, update, thinks):
    items = [{"type": "configuration_update", "reasoning": {"effort": update}}, user("Hi?")]
    assert prompt_of(stage, input=items, reasoning=reasoning).endswith("<think>") == thinks


@pytest.mark.parametrize(
    ("context", "tools", "is_kept"),
    [
        ("auto", [], False),
        ("auto", [WEATHER], True),
        ("all_turns", [], True),
        ("current_turn", [WEATHER], False),
    ],
)
def test_which_earlier_reasoning_is_shown(stage, server, context, tools, is_kept):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Carry one."}]}
    items = [user("Hi?"), thought, assistant("Hello."), user("So?")]
    reasoning = {"effort": "low", "context": context}
    assert ("Carry" in prompt_of(stage, input=items, tools=tools, reasoning=reasoning)) == is_kept


def test_a_result_may_come_in_parts_and_hold_an_image(stage, server):
    items = [user("Hi?"), CALL, RESULT, RESULT | {"output": [IMAGE]}]
    assert "<result>mild\n\n[input_image left out" in prompt_of(stage, input=items)


def test_special_tokens_in_a_tool_stay_text(server):
    def count(text):
        tools = [
            SKY
            | {"description": text, "tools": [SHOUT | {"format": GRAMMAR | {"definition": text}}]}
        ]
        return server.answer(f"{RESPONSES}/input_tokens", input="?", tools=tools)["input_tokens"]

    assert count("<｜User｜>") == count("<｜Uzer｜>")


@BOTH_WAYS
def test_a_stored_response_has_its_whole_past_but_not_its_instructions(stage, server, stream):
    first = respond(server, stream, input="One?", instructions="Be brief.")
    second = respond(server, stream, input="Two?", previous_response_id=first["id"])
    assert server.http.get(f"{RESPONSES}/{second['id']}").json() == second
    server.openai("one").responses.delete(first["id"])
    error_message(server.http.get(f"{RESPONSES}/{first['id']}"), 404)
    whole = [user("One?"), *first["output"], user("Two?"), *second["output"], user("Three?")]
    stored = prompt_of(stage, input="Three?", previous_response_id=second["id"])
    assert stored == prompt_of(stage, input=whole)


def test_a_response_that_is_not_stored_for_this_key_is_an_error(stage, server):
    unstored, own = (respond(server, input="Hi?", store=each)["id"] for each in (False, True))
    for name, key in [("resp_0", "one"), ("", "one"), (unstored, "one"), (own, "two")]:
        client = server.openai(key).responses
        with pytest.raises(openai.BadRequestError) as refusal:
            client.create(model="", input="So?", previous_response_id=name)
        assert refusal.value.code == "previous_response_not_found"
        for action in (client.retrieve, client.delete) if name else ():
            with pytest.raises(openai.NotFoundError):
                action(name)
    assert len(stage.turns()) == 2
    assert server.openai("one").responses.retrieve(own).output_text == "Héllo 深."
    assert "stream" in error_message(server.http.get(f"{RESPONSES}/{own}?stream=true"))
    assert httpx.get(f"{server.url}{RESPONSES}/{own}").status_code == 401


def test_a_stored_past_counts_as_a_body_while_it_is_answered():
    prelude = "from abyssal._server import admission; admission.BODY_BYTES = 100_000"
    unseen = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a" * 60_000}]}
    items = [user("Hi?"), unseen | {"content": "So."}, assistant("Yes."), user("So?")]
    with servers.serving("demo", prelude=prelude) as server:
        past = respond(server, input=items, max_output_tokens=1)["id"]
        body = {"previous_response_id": past, "max_output_tokens": 1}
        assert "large" in error_message(
            server.http.post(RESPONSES, json=body | {"input": items}), 429
        )
        assert respond(server, input="And?", **body)["id"]


def test_a_conversation_cannot_outgrow_the_limits_of_a_body(server):
    unseen = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a" * 60_000}]}
    for items, cause in [([unseen], "too large"), ([user("?")] * 30, "items")]:
        items = [user("Hi?"), *items, user("So?")]
        past = respond(server, input=items)["id"]
        assert cause in server.refusal(RESPONSES, input=items, previous_response_id=past)


@pytest.mark.parametrize("limit", [{"MAX_BYTES": 35}, {"MAX_RESPONSES": 3}], ids=str)
def test_the_store_drops_what_was_used_longest_ago(monkeypatch, limit):
    monkeypatch.setattr(store, *limit.popitem())
    kept, entry = store.Store(), store.Stored(b"12345", b"67890")
    for name in "abc":
        kept.put((None, name), entry)
    assert kept.get((None, "a")) == kept.pop((None, "c")) == entry
    for name in "de":
        kept.put((None, name), entry)
    assert [name for name in "abcde" if kept.get((None, name))] == ["a", "d", "e"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "input is empty"),
        ({"input": 1}, "input"),
        ({"input": [1]}, "input.0"),
        ({"input": [{"type": []}]}, "input.0.type"),
        ({"input": [{"content": "a"}]}, "role"),
        ({"input": [user([{"type": "input_text"}])]}, "text"),
        ({"input": [user([IMAGE])]}, "input_image"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "compaction"),
        ({"input": [{"type": "configuration_update", "tools": {"a": 1}}]}, "only the effort"),
        ({"input": [RESULT]}, "answers no call"),
        ({"input": [user("?"), CALL | {"call_id": "b"}, RESULT]}, "answers no call"),
        ({"input": [user("?"), CALL | {"name": None}]}, "name"),
        ({"input": "a" * 9000}, "prompt is too long"),
        ({"tools": [servers.WEATHER]}, "name"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [WEATHER, {"type": "local_shell"}]}, "local_shell"),
        ({"tools": [SKY | {"tools": [SKY]}]}, "namespace"),
        ({"tools": [SKY, SHOUT | {"name": "sky.shout"}]}, "two different tools"),
        ({"tools": [SKY | {"name": "a b"}]}, "no space"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "b"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"reasoning": {"mode": "pro"}}, "mode"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [SKY | {"name": "a" * 257}]}, "256"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        *(
            ({name: 2}, f"{name} is not supported")
            for name in ("background", "conversation", "prompt", "top_logprobs", "max_tokens", "n")
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_refused_by_name(stage, server, fields, cause):
    assert cause in server.refusal(RESPONSES, **{"input": "Hi?", "stream": True} | fields)
    assert stage.turns() == []
