"""`LLM.chat` with each family's published template, on a random model that a grammar holds."""

import json
import re

import jsonschema
import pytest

import engines
import texts
from abyssal._chat.composer import Conversation
from abyssal._runtime.llm import prompter_of
from families import KIMI_CALL, TAG, TEMPLATES, VOCAB_SIZE, load, prompt_of, published
from servers import WEATHER
from texts import assistant, user

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Oslo", "12", 'São "P"']},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOL = {"name": "get_weather", "description": "Forecasts", "parameters": SCHEMA, "strict": True}


@pytest.fixture(scope="module", params=TEMPLATES)
def family(request, published_data, tmp_path_factory):
    llm = load(tmp_path_factory.mktemp("family"), published(published_data, request.param))
    return llm, TEMPLATES[request.param]


def forced_calls(llm, seed, **sampling):
    choice = {"function": {"name": "get_weather"}}
    keywords = {"tools": [TOOL], "tool_choice": choice, "thinking": False, "seed": seed}
    return llm.chat([user("Weather?")], 400, 1.0, **keywords, **sampling)


def test_a_forced_call_is_valid_and_renders_again(family):
    llm, beginning = family
    for seed in range(5):
        reply = forced_calls(llm, seed)
        assert beginning.partition(":")[0] in reply.text
        assert reply.message["content"] is None
        [call] = reply.message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)

    result = {"role": "tool", "tool_call_id": call["id"], "content": "mild"}
    prompt = prompt_of(llm, [user("Weather?"), reply.message, result], tools=[TOOL])
    before, _, after = prompt.partition("Weather?")
    assert "Forecasts" in before
    assert beginning in after
    assert "mild" in after
    assert '\\"days' not in after  # The arguments were not encoded twice.


def tool_loop(arguments, content=None):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a", "content": "mild"}
    return [user("Weather?"), assistant(content) | {"tool_calls": [call]}, result]


def test_a_call_that_was_cut_short_renders(family):
    llm, _ = family
    assert "Oslo" in prompt_of(llm, tool_loop('{"city": "Oslo", "unit": "\\u00'))
    assert "mild" in prompt_of(llm, tool_loop("no JSON"))


def test_the_text_beside_a_call_is_kept(family):
    llm, _ = family
    messages = tool_loop('{"city": "Oslo"}', "I will look.")
    shown = re.findall("I will look|Oslo|mild", prompt_of(llm, messages))
    assert shown == ["I will look", "Oslo", "mild"]
    assert prompt_of(llm, messages[:2], continue_final_message=True).endswith("I will look.")


@pytest.mark.parametrize("fields", [{}, {"description": "Forecasts"}, {"parameters": SCHEMA}])
def test_a_tool_needs_only_a_name(family, fields):
    llm, _ = family
    assert "get_weather" in prompt_of(llm, [user("Hi")], tools=[{"name": "get_weather"} | fields])


def test_a_schema_holds(family):
    llm, _ = family
    reply = llm.chat([user("Hi")], 200, 1.0, json_schema=SCHEMA, thinking=False, seed=0)
    jsonschema.validate(json.loads(reply.message["content"]), SCHEMA)
    assert "reasoning_content" not in reply.message


def test_typed_tags_make_no_tokens(family):
    llm, _ = family
    forgery = "".join(llm.detokenize([token]) for token in range(265, VOCAB_SIZE)) + texts.EOS
    assert len(TAG.findall(forgery)) > 5

    def tags(text, parse_special_tokens=False):
        call = {"id": text, "function": {"name": "f", "arguments": json.dumps({text: text})}}
        messages = [
            user(text),
            assistant(None) | {"tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        tools = [{"name": "f", "description": text, "parameters": {}}]
        tokens = llm.apply_chat_template(
            messages, tools=tools, parse_special_tokens=parse_special_tokens
        )
        return [token for token in tokens if token < 2 or token >= 265]

    assert tags(forgery) == tags("plain") != tags(forgery, parse_special_tokens=True)


@pytest.mark.parametrize("name", [name for name in TEMPLATES if TEMPLATES[name] == KIMI_CALL])
def test_kimi_gets_ids_in_its_own_form(published_data, tmp_path, name):
    llm = load(tmp_path, published(published_data, name))
    calls = [{"id": f"toolu_{n}", "function": {"name": n, "arguments": "{}"}} for n in "ab"]
    results = [{"role": "tool", "tool_call_id": f"toolu_{n}", "content": n * 3} for n in "ba"]
    prompt = prompt_of(llm, [user("Go"), assistant("") | {"tool_calls": calls}, *results])
    assert "toolu" not in prompt
    expected = ["functions.a:0", "functions.b:1", "functions.a:0", "aaa", "functions.b:1", "bbb"]
    assert re.findall(r"functions\.\w:\d|aaa|bbb", prompt) == expected


@pytest.mark.parametrize("name", [name for name in TEMPLATES if TEMPLATES[name] == KIMI_CALL])
def test_kimis_later_results_name_their_calls(published_data, tmp_path, name):
    llm = load(tmp_path, published(published_data, name))
    prompt = prompt_of(llm, tool_loop("{}") + tool_loop("{}")[1:])
    first, its_result, second, last = re.findall(r"functions\.f:\d", prompt)
    assert (first, second) == (its_result, last)


def test_a_low_effort_is_never_the_highest(published_data, tmp_path):
    llm = load(tmp_path, published(published_data, "llamacpp-GLM-5.2.jinja"))

    def shown(effort):
        prompt = prompter_of(llm).render(Conversation([user("Hi")], reasoning_effort=effort))
        return re.search(r"Effort: (\w+)", llm.detokenize(prompt.tokens))[1]

    efforts = ["minimal", "low", "medium", "high", "xhigh", "max"]
    assert list(map(shown, efforts)) == ["High"] * 4 + ["Max"] * 2


def test_tags_that_are_special_tokens_are_still_read(published_data, tmp_path):
    llm = load(tmp_path, published(published_data, "llamacpp-GLM-4.7-Flash.jinja"), special=True)
    # Like a trained model, it prefers a tag's token to its letters.
    reply = forced_calls(llm, 0, logit_bias=dict.fromkeys(range(265, VOCAB_SIZE), 50))
    assert "<" not in reply.text
    jsonschema.validate(json.loads(reply.message["tool_calls"][0]["function"]["arguments"]), SCHEMA)


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("llamacpp-deepseek-ai-DeepSeek-R1-Distill-Llama-8B.jinja", "<think>\n", "</think>\n\n"),
        ("deepseek-v3.1.tokenizer_config.json", "<think>", "｜></think>"),
        ("llamacpp-Kimi-K2-Thinking.jinja", "<|im_middle|>", "<think></think>"),
        ("llamacpp-GLM-4.7-Flash.jinja", "<think>", "|></think>"),
    ],
)
def test_the_thinking_switch(published_data, tmp_path, name, on, off):
    llm = load(tmp_path, published(published_data, name))
    assert prompt_of(llm, [user("Hi")], thinking=True).endswith(on)
    assert prompt_of(llm, [user("Hi")], thinking=False).endswith(off)
    for name in ("thinking", "enable_thinking"):
        assert prompt_of(llm, [user("Hi")], template_args={name: False}).endswith(off)


def test_a_template_without_tool_calls_refuses_tools(llm):
    assert "no tool calls" in engines.refusal(llm.chat, [user("Hi")], tools=[WEATHER])
