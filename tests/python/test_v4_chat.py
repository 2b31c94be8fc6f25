"""Conversations in DeepSeek V4's format, through the library, the server and the commands."""

import pytest

import engines
import servers
import v4_models
from abyssal._runtime.llm import prompter_of
from commands import json_of
from replies import calls_of, dsml_v4
from servers import CITY, MESSAGES, WEATHER
from texts import ASSISTANT, BOS, EOS, USER, assistant, user

CALLS = [("get_weather", {"city": "Oslo"}), ("now", {})]
BLOCK = dsml_v4(CALLS)
# It calls tools if it may think, and otherwise answers.
SCRIPT = ["Look.", "</think>\n", BLOCK[1:9], BLOCK[9:70], BLOCK[70:], EOS, "</think>", "Mild."]
RESULTS = f"{USER}<tool_result>mild</tool_result>\n\n<tool_result>noon</tool_result>"
LOOP = f"{USER}Weather?{ASSISTANT}</think>{BLOCK}{EOS}{RESULTS}{ASSISTANT}</think>"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return v4_models.write(tmp_path_factory.mktemp("scripted"), SCRIPT)


@pytest.fixture(scope="module")
def server(scripted):
    with servers.serving(scripted) as running:
        yield running


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """It is random."""
    return engines.load(v4_models.write(tmp_path_factory.mktemp("random")))


@pytest.fixture(scope="module")
def spell(scripted):
    prompter = v4_models.text_side(scripted)
    return lambda tokens: v4_models.spelled(prompter, tokens)


def test_a_tool_loop_through_openais_api(server, spell):
    chat = server.openai().chat.completions
    fields = {
        "model": "",
        "temperature": 0,
        "tools": [WEATHER, {"type": "function", "function": {"name": "now"}}],
    }
    messages = [user("Weather?")]
    with chat.stream(messages=messages, **fields) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, chat.create(messages=messages, **fields)):
        [choice] = reply.choices
        message = choice.message.model_dump(exclude_none=True)
        assert (choice.finish_reason, message["reasoning_content"]) == ("tool_calls", "Look.")
        assert (calls_of(message), message.get("content") or "") == (CALLS, "")

    results = zip(message["tool_calls"], ["mild", "noon"], strict=True)
    answers = [
        {"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in results
    ]
    fields["messages"] = [*messages, message, *reversed(answers)]
    reply = server.answer(servers.CHAT, reasoning_effort="none", **fields)
    assert reply["choices"][0]["message"]["content"] == "Mild."
    prompt = server.answer("/tokenize", reasoning_effort="none", **fields)["tokens"]
    assert spell(prompt).endswith(LOOP)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    thinking = spell(server.answer("/tokenize", reasoning_effort="max", **fields)["tokens"])
    assert thinking.startswith(BOS + "Reasoning Effort: Beyond")
    assert thinking.endswith(f"<think>Look.</think>{BLOCK}{EOS}{RESULTS}{ASSISTANT}<think>")


def test_a_tool_loop_through_anthropics_api(server):
    tools = [{"name": "get_weather", "input_schema": CITY}, {"name": "now", "input_schema": {}}]
    fields = {"model": "", "max_tokens": 99, "tools": tools, "messages": [user("Weather?")]}
    greedy = {"extra_body": {"temperature": 0}}
    with server.anthropic().messages.stream(
        thinking={"type": "adaptive"}, **fields, **greedy
    ) as stream:
        reply = stream.get_final_message()
    thought, *uses = reply.content
    assert (reply.stop_reason, thought.thinking) == ("tool_use", "Look.")
    assert [(use.name, use.input) for use in uses] == CALLS

    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "."} for use in uses]
    fields["messages"] += [assistant(reply.content), user(results)]
    answer = server.anthropic().messages.create(**fields, **greedy)
    assert (answer.stop_reason, [block.text for block in answer.content]) == ("end_turn", ["Mild."])


@pytest.mark.parametrize("effort", ["low", "high", "max"])
def test_both_apis_give_an_effort_the_same_prompt(server, effort):
    fields = {"messages": [user("U")], "thinking": {"type": "adaptive"}}
    counted = server.answer(f"{MESSAGES}/count_tokens", output_config={"effort": effort}, **fields)
    tokenized = server.answer("/tokenize", messages=[user("U")], reasoning_effort=effort)
    assert counted["input_tokens"] == tokenized["count"]
    assert (tokenized["count"] > 100) == (effort != "low")


def test_the_command_takes_an_effort(scripted, spell):
    reply = json_of("generate", scripted, "-p", "U", "-n", 1, "--reasoning-effort", "high")
    assert spell(reply["prompt_token_ids"]).startswith(BOS + "Reasoning Effort: Abs")


def test_the_library_takes_an_effort(llm):
    prompt = llm.chat([user("U")], 1, reasoning_effort="max").prompt_token_ids
    assert prompt == llm.apply_chat_template([user("U")], reasoning_effort="max")
    assert llm.detokenize(prompt).startswith("Reasoning Effort: Beyond")
    assert "a string" in engines.refusal(llm.chat, [user("U")], reasoning_effort=[3])
    assert "not 3" in engines.refusal(llm.chat, [user("U")], reasoning_effort=3)


def test_a_forced_call_renders_back_to_the_same_text(llm):
    properties = {
        "city": {"enum": ["12", 'São "P"']},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["1", 1, None]},
        "hours": {"type": "array", "items": {"enum": [True, "é"]}, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    keywords = {"tools": [{"name": "f", "parameters": schema, "strict": True}], "thinking": False}
    closed = {"add_generation_prompt": False}
    for seed in range(5):
        choice = {"function": {"name": "f"}}
        reply = llm.chat([user("U")], 600, 1.0, tool_choice=choice, seed=seed, **keywords)
        assert reply.text == dsml_v4(calls_of(reply.message))
        again = llm.apply_chat_template(
            [user("U"), reply.message], template_args=closed, **keywords
        )
        written = reply.prompt_token_ids + reply.token_ids
        assert v4_models.spelled(prompter_of(llm), again) == v4_models.spelled(
            prompter_of(llm), written
        )
