import json
import re
import time

import pytest

import engines
import texts
from abyssal._text.template import load_chat_template
from abyssal._text.v32_format import TOOLS_PASSAGE
from texts import ASSISTANT, BOS, EOS, USER, assistant, user

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"é": None}}}


def call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": arguments}}


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.fixture
def template_with(tmp_path):
    def load(model_type="deepseek_v32", **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        texts.write_config(tmp_path, {"bos_token": BOS} | config)
        return load_chat_template(tmp_path)

    return load


def test_the_published_conversation_renders_to_the_letter(template_with, published_data):
    prompts = published_data / "prompts"
    given = json.loads((prompts / "deepseek-v3.2.input.json").read_text())
    arguments = {"tools": given["tools"], "thinking": True}
    rendered = template_with().render(given["messages"], arguments=arguments)
    assert rendered == (prompts / "deepseek-v3.2.expected.txt").read_text().removesuffix("\n")


def test_only_v32_without_a_template_gets_the_format(template_with):
    assert template_with("deepseek_v3") is None
    assert template_with(bos_token="<s>") is None
    assert template_with(chat_template="own").render([user("U")]) == "own"


@pytest.mark.parametrize(
    ("default", "arguments", "opening"),
    [
        ({}, {}, "</think>"),
        ({}, {"thinking": True}, "<think>"),
        ({}, {"enable_thinking": True}, "<think>"),
        ({"thinking": True}, {}, "<think>"),
        ({"thinking": True}, {"thinking_mode": "chat"}, "</think>"),
        ({"thinking": True}, {"enable_thinking": False}, "</think>"),
    ],
)
def test_thinking_is_off_unless_asked_for(template_with, default, arguments, opening):
    rendered = template_with(chat_template_kwargs=default).render([user("U")], arguments=arguments)
    assert rendered == f"{BOS}{USER}U{ASSISTANT}{opening}"


@pytest.mark.parametrize(
    "reply",
    [
        assistant("A") | {"reasoning_content": "R"},
        assistant("A") | {"reasoning": "R"},
        assistant("R</think>A"),
        assistant("<think>R</think>A"),
    ],
)
def test_reasoning_is_kept_only_for_the_last_question(template_with, reply):
    rendered = template_with().render(
        [user("U"), reply, user("V"), reply], False, {"thinking": True}
    )
    earlier = f"{USER}U{ASSISTANT}</think>A{EOS}"
    assert rendered == f"{BOS}{earlier}{USER}V{ASSISTANT}<think>R</think>A{EOS}"


def test_system_text_and_tools_come_first(template_with):
    parts = [{"type": "text", "text": "T"}, {"type": "text", "text": "2"}]
    messages = [
        {"role": "system", "content": "S"},
        user("U"),
        {"role": "developer", "content": parts},
    ]
    schema = '{"name": "f", "parameters": {"é": null}}'
    assert template_with().render(messages, arguments={"tools": [TOOL, TOOL["function"]]}) == (
        f"{BOS}S\n\nT2\n\n{TOOLS_PASSAGE}{schema}\n{schema}\n</functions>\n"
        f"{USER}U{ASSISTANT}</think>"
    )


def test_only_strings_go_into_a_call_unquoted(template_with):
    rendered = template_with().render([user("U"), calling(call("1", {"a": '"<é', "b": [1, "é"]}))])
    assert 'name="a" string="true">"<é</｜DSML｜parameter>\n' in rendered
    assert 'name="b" string="false">[1, "é"]</｜DSML｜parameter>\n' in rendered


def test_results_take_the_order_of_their_calls(template_with):
    messages = [
        user("U"),
        calling(call("1", "{}"), call("2", "")),
        result("2", "B"),
        result("1", "A"),
    ]
    ending = "<result>A</result>\n<result>B</result>\n</function_results>\n\n</think>"
    assert template_with().render(messages).endswith(ending)


@pytest.mark.parametrize(
    ("ids", "answered", "expected"),
    [("123", "31", ["B", "", "A"]), ("123", "x", ["A", "", ""]), ("111", "1", ["A", "", ""])],
)
def test_a_call_without_a_result_gets_an_empty_one(template_with, ids, answered, expected):
    messages = [calling(*(call(each, "{}") for each in ids)), *map(result, answered, "AB")]
    assert re.findall("<result>(.*)</result>", template_with().render(messages)) == expected


def test_many_results_are_ordered_quickly(template_with):
    ids = [f"call_{number:06}" for number in range(40_000)]
    messages = [calling(*(call(each, "") for each in ids)), *map(result, ids[::-1], ids[::-1])]
    start = time.process_time()
    assert re.findall("<result>(.*)</result>", template_with().render(messages)) == ids
    assert time.process_time() - start < 5


def test_a_message_can_be_continued(template_with):
    rendered = template_with().render([user("U"), assistant("Well, ")], continue_final_message=True)
    assert rendered == f"{BOS}{USER}U{ASSISTANT}</think>Well, "


def test_reasoning_can_be_continued(template_with):
    rendered = template_with().render([user("U"), assistant("<think>So")], True, {"thinking": True})
    assert rendered == f"{BOS}{USER}U{ASSISTANT}<think>So"


def test_content_is_left_whole_when_its_reasoning_is_given_apart(template_with):
    reply = assistant("the </think> tag") | {"reasoning_content": ""}
    assert template_with().render([user("U"), reply]).endswith(f"</think>the </think> tag{EOS}")


@pytest.mark.parametrize(
    ("messages", "arguments", "cause"),
    [
        ([{"role": "judge", "content": "J"}], {}, "role of messages[0]"),
        ([user([{"type": "image_url"}])], {}, "content of messages[0]"),
        ([user("U"), result("1", "A")], {}, "1 tool results answer 0"),
        ([calling(call("1", "{}")), result("1", "A"), result("2", "B")], {}, "2 tool results"),
        ([calling(call("1", "{"))], {}, "not JSON"),
        ([calling(call("1", "[1]"))], {}, "a JSON object"),
        ([calling(call("1", {"a": {1}}))], {}, "JSON values"),
        ([calling("f")], {}, "tool call of messages[0]"),
        ([user("U")], {"tools": TOOL}, "tools must be"),
        ([user("U")], {"tools": [{}]}, "tools[0]"),
        ([user("U")], {"thinking": "no"}, "thinking must be"),
    ],
)
def test_a_faulty_conversation_is_refused(template_with, messages, arguments, cause):
    assert cause in engines.refusal(template_with().render, messages, arguments=arguments)
