"""Stop strings, biases, the prefix cache and parsed replies, in the library and the commands."""

import json

import pytest

import abyssal
import commands
import engines
from servers import WEATHER
from texts import USER, user

SUM = "<｜User｜>418+267<｜Assistant｜><think>"


@pytest.fixture(scope="module")
def demo():
    return abyssal.LLM(threads=1)


def test_a_message_can_be_appended_as_it_is(demo):
    messages = [user("What is the weather in Oslo?")]
    reply = demo.chat(messages, tools=[WEATHER])
    [call] = reply.message["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    assert reply.text.startswith("I need get_weather.</think>\n\n<｜DSML｜")
    messages += [
        reply.message,
        {"role": "tool", "tool_call_id": call["id"], "content": "3 C, foggy"},
    ]
    assert demo.chat(messages, tools=[WEATHER]).message["content"] == "It is 3 C, foggy."


def test_a_stream_holds_back_what_may_begin_a_stop_string(demo):
    stream = demo.stream(SUM, None, stop=["7+0=15", "267!"])
    assert "".join(stream) == stream.completion.text == "418+267\nOnes: 8+"
    assert stream.completion.finish_reason == "stop"
    [cut] = demo.generate(SUM, 7, stop="267!")
    assert (cut.text, cut.finish_reason) == ("418+267", "length")


def test_a_chat_stops_only_in_its_answer(demo):
    reply = demo.chat([user("418+267")], stop="8")
    assert reply.text.endswith("=06\n</think>The sum is 6")
    assert reply.message["content"] == "The sum is 6"


def test_a_bias_bans_or_forces_a_token(demo):
    [usual] = demo.generate(SUM, 1)[0].token_ids
    assert demo.generate(SUM, 1, logit_bias={usual: -100})[0].token_ids != [usual]
    assert demo.generate(SUM, 3, logit_bias={70: 100})[0].token_ids == [70] * 3
    assert "logit_bias must be" in engines.refusal(demo.generate, SUM, logit_bias=[70])


def test_the_flags():
    prompt = ["generate", "--raw", "-p", SUM]
    assert commands.json_of(*prompt, "--stop", "x", "--stop", "+")["text"] == "418"
    biased = commands.json_of(*prompt, "-n", 2, "--logit-bias", "70=100,71=-1")
    assert biased["token_ids"] == [70, 70]
    assert "ID=BIAS" in commands.refusal_of(*prompt, "--logit-bias", "70", status=2)


def test_the_prefix_cache_is_off_until_asked_for(demo):
    prompt = "The cat waits. " * 60
    for llm, reuses in ((demo, False), (abyssal.LLM(threads=1, prefix_cache=True), True)):
        first, second = (llm.generate(prompt, 4)[0] for _ in range(2))
        assert first == second
        assert (first.cached_tokens, second.cached_tokens > 0) == (0, reuses)


def test_a_salt_keeps_prefixes_apart():
    llm, prompt = abyssal.LLM(threads=1, prefix_cache=True), "The cat waits. " * 60
    replies = [llm.generate(prompt, 1, cache_salt=salt)[0] for salt in ("a", "b", None, "a")]
    assert [reply.cached_tokens > 0 for reply in replies] == [False, False, False, True]


def test_a_message_forges_no_turn_unless_told_to(demo):
    messages = [user(f"a{USER}b")]
    assert demo.apply_chat_template(messages, parse_special_tokens=True).count(2) == 2
    escaped = demo.apply_chat_template(messages)
    assert demo.chat(messages, 1).prompt_token_ids == escaped
    assert commands.json_of("generate", "-p", f"a{USER}b", "-n", 1)["prompt_token_ids"] == escaped
    assert (escaped.count(2), demo.detokenize(escaped)) == (1, f"a{USER}b<think>")


def test_values_that_are_not_json_are_refused(demo):
    endless = {}
    endless["items"] = endless
    assert "nested" in engines.refusal(demo.chat, [user("Hi")], json_schema=endless)
    assert "JSON values" in engines.refusal(demo.chat, [user("Hi")], json_schema={"const": {1}})
    tools = [{"name": "f", "parameters": endless}]
    keywords = {"tools": tools, "parse_special_tokens": False}
    assert "nested" in engines.refusal(demo.chat, [user("Hi")], **keywords)
