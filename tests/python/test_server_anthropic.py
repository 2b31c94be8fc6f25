"""Anthropic's routes, through the official client and the demonstration model."""

import json

import anthropic
import jsonschema
import pytest

from servers import CITY, MESSAGES
from texts import assistant, user

SUM = [user("What is 418 + 267?")]
THINKING = {"type": "enabled", "budget_tokens": 1024}
WEATHER = {"name": "get_weather", "input_schema": CITY}


@pytest.fixture(scope="module")
def client(server):
    with server.anthropic() as client:
        yield client


def summary(message):
    blocks = [
        block.model_dump(exclude_none=True, exclude={"parsed_output"}) for block in message.content
    ]
    usage = message.usage
    prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
    return blocks, message.stop_reason, message.stop_sequence, prompt_tokens, usage.output_tokens


def ask(client, messages, **fields):
    """The plain reply, once the client has put the same one together from a stream."""
    fields = {"model": "any", "messages": messages, "max_tokens": 300} | fields
    plain = client.messages.create(**fields)
    with client.messages.stream(**fields) as stream:
        assert summary(stream.get_final_message()) == summary(plain)
    anthropic.types.Message.model_validate(plain.model_dump())
    return plain


def test_thinking_is_a_block_of_its_own(client):
    reply = ask(client, SUM, thinking=THINKING)
    thought, answer = reply.content
    assert thought.thinking.startswith("418+267\nOnes: 8+7+0=15\n")
    assert thought.signature
    assert (answer.text, reply.stop_reason) == ("The sum is 685.", "end_turn")
    assert [block.type for block in ask(client, SUM).content] == ["text"]


@pytest.mark.parametrize("thinking", [THINKING, {"type": "disabled"}])
def test_a_whole_tool_loop(client, thinking):
    messages = [user("What is the weather in Paris and Rome?")]
    reply = ask(client, messages, tools=[WEATHER], thinking=thinking)
    paris, rome = reply.content[-2:]
    assert reply.stop_reason == "tool_use"
    assert (paris.name, paris.input, rome.input) == (
        "get_weather",
        {"city": "Paris"},
        {"city": "Rome"},
    )

    results = [
        {"type": "tool_result", "tool_use_id": rome.id, "content": "31 C, sunny"},
        {
            "type": "tool_result",
            "tool_use_id": paris.id,
            "content": [{"type": "text", "text": "12 C, rainy"}],
        },
    ]
    messages += [assistant(reply.content), user(results)]
    reply = ask(client, messages, tools=[WEATHER], thinking=thinking)
    assert reply.content[-1].text == "It is 12 C, rainy and 31 C, sunny."


def test_a_call_cut_at_any_token_is_the_same_streamed(client):
    question = [user("What is the weather in Oslo?")]
    whole = ask(client, question, tools=[WEATHER]).usage.output_tokens
    for count in range(1, whole):
        reply = ask(client, question, tools=[WEATHER], max_tokens=count)
        assert reply.stop_reason == "max_tokens"
        inputs = [block.input for block in reply.content if block.type == "tool_use"]
        assert inputs in ([], [{"city": "Oslo"}])


def test_a_forced_tool_among_server_tools(client):
    schema = CITY | {"properties": {"city": {"enum": ["Oslo", "Lima"]}}}
    tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        WEATHER | {"input_schema": schema},
    ]
    [call] = ask(
        client, SUM, tools=tools, tool_choice={"type": "tool", "name": "get_weather"}
    ).content
    jsonschema.validate(call.input, schema)


def test_the_tool_runner_falls_back_from_threads(client):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Forecasts."""
        return f"{len(city)} C, foggy"

    messages = [user("What is the weather in Oslo?")]
    runner = client.beta.messages.tool_runner(
        model="any", max_tokens=300, messages=messages, tools=[get_weather]
    )
    assert runner.until_done().content[-1].text == "It is 4 C, foggy."


def test_a_schema(client):
    total = {"type": "integer", "minimum": 0, "maximum": 1998}
    schema = {"type": "object", "properties": {"total": total}, "required": ["total"]}
    format = {"format": {"type": "json_schema", "schema": schema}}
    reply = ask(client, SUM, thinking=THINKING, output_config=format)
    jsonschema.validate(json.loads(reply.content[1].text), schema)


def test_a_stop_sequence_is_named(client):
    reply = ask(client, SUM, thinking=THINKING, stop_sequences=["68", "zz"])
    assert reply.content[1].text == "The sum is "
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "68")


def test_a_final_assistant_message_is_continued(client):
    messages = [*SUM, assistant("418+267\nOnes: 8")]
    assert ask(client, messages).content[0].text.startswith("+7+0=15\nTens: 1+6+1=08\n")


def test_the_count_is_that_of_the_prompt(client):
    fields = {"system": "Be brief.", "tools": [WEATHER]}
    counted = client.messages.count_tokens(model="any", messages=SUM, **fields).input_tokens
    assert counted == summary(ask(client, SUM, **fields))[3]
    beyond_context = client.messages.count_tokens(model="any", messages=[user("7" * 9000)])
    assert beyond_context.input_tokens > 9000


def test_the_billing_line_does_not_defeat_the_cache(client):
    def usage(stamp):
        texts = [f"x-anthropic-billing-header: cc_version=2; cch={stamp};", "A dog sings. " * 70]
        system = [{"type": "text", "text": text} for text in texts]
        return client.messages.create(model="m", max_tokens=1, system=system, messages=SUM).usage

    cold, warm = usage("a1b2c"), usage("9f8e7")
    assert cold.cache_read_input_tokens == 0
    assert warm.cache_read_input_tokens + warm.input_tokens == cold.input_tokens
    assert warm.input_tokens <= 64 < warm.cache_read_input_tokens


def test_refusals_reach_the_client_as_its_own_errors(client, server):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(model="m", max_tokens=1, messages=[user("7" * 9000)])
    image = [user([{"type": "image", "source": {}}])]
    assert "only text" in server.refusal(MESSAGES, max_tokens=1, messages=image)
    assert server.refusal(MESSAGES, messages=SUM) == "max_tokens: Field required"
    assert [model.id for model in client.models.list()] == ["demo"]


@pytest.mark.parametrize("kind", ["image", "document"])
def test_a_note_stands_for_a_result_that_is_not_text(server, kind):
    def count(content):
        use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": content}
        messages = [user("Look"), assistant([use]), user([result])]
        return server.answer(f"{MESSAGES}/count_tokens", messages=messages)

    blocks = [{"type": "text", "text": "Here"}, {"type": kind, "source": {}}]
    assert count(blocks) == count(f"Here\n\n[{kind} left out: the model reads only text]")
