"""Every family shows all of a conversation, in order, in a prompt that grows at its end."""

import itertools
import os.path
import re

import pytest

import abyssal
import engines
import v4_models
from abyssal._chat.composer import Conversation
from abyssal._chat.tools import make_offer
from abyssal._runtime.llm import prompter_of
from abyssal._server.apis.anthropic_request import ConversationBody
from families import TEMPLATES, load, published
from servers import CITY, WEATHER
from texts import ASSISTANT, EOS, EOS_ID, USER, assistant, user

# A template may write a reply's opening otherwise once it is history, or close what is open.
REWRITTEN = 40


@pytest.fixture(scope="module", params=["built-in", "v4", "v4.1", *TEMPLATES])
def prompter(request, tmp_path_factory):
    if request.param == "built-in":
        return prompter_of(abyssal.LLM(threads=1))
    if config := {"v4": v4_models.JULY, "v4.1": v4_models.V41}.get(request.param):
        return v4_models.prompter(tmp_path_factory.mktemp("v4"), config)
    template = published(request.getfixturevalue("published_data"), request.param)
    return prompter_of(load(tmp_path_factory.mktemp("family"), template))


def text_of(prompter, conversation):
    spellings = prompter.tokenizer.token_bytes
    return b"".join(spellings[token] for token in prompter.render(conversation).tokens).decode()


def shown(prompter, messages, **keywords):
    offer = make_offer([WEATHER], None, parallel=True)
    return text_of(prompter, Conversation(messages, offer, thinking=True, **keywords))


def marks(prompt):
    return "".join(re.findall(r"@(\w)", prompt))


def system(content):
    return {"role": "system", "content": content}


def calling(thought):
    call = {"id": "a", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
    return assistant("") | {"reasoning_content": thought, "tool_calls": [call]}


def result(content):
    return {"role": "tool", "tool_call_id": "a", "content": content}


def assert_grows(prompts):
    for earlier, later in itertools.pairwise(prompts):
        assert len(os.path.commonprefix([earlier, later])) >= len(earlier) - REWRITTEN  # noqa: RUF071


def test_system_messages_stay_in_place(prompter):
    messages = [system("@a"), system("@b"), user("@c"), system("@d"), calling(""), result("@e")]
    messages += [system("@f"), assistant("@g"), {"role": "developer", "content": "@h"}, user("@i")]
    assert marks(shown(prompter, messages)) == "abcdefghi"
    assert_grows([shown(prompter, messages[:end], kept_turns=None) for end in (4, 7, 10)])


def test_text_after_a_result_keeps_the_loops_reasoning(prompter):
    loop = [user("@a"), calling("@R" * 30), result("@b")]
    messages = [*loop, user("@c"), calling("@S" * 30), result("@d"), user("@e")]
    prompts = [shown(prompter, messages[:end]) for end in (3, 4, 7)]
    assert re.sub("[RS]", "", marks(prompts[-1])) == "abcde"
    assert ("@R" in prompts[-1]) == ("@S" in prompts[-1]) == ("@R" in prompts[0])
    assert f"</think>{USER}" not in prompts[-1]
    assert_grows(prompts)


def test_so_many_turns_keep_their_reasoning(prompter):
    turns = [[user("?"), calling(f"@{n}"), result("."), assistant("!")] for n in range(3)]
    messages = [*turns[0], *turns[1], *turns[2][:3]]
    seen = [marks(shown(prompter, messages, kept_turns=count)) for count in (1, 2, 9, None)]
    assert seen[2:] == ["012" if seen[0] else ""] * 2  # Some templates never show it.
    if "<tool_result>" in shown(prompter, messages):  # With tools, V4 and V4.1 forget nothing.
        assert seen[:2] == ["012"] * 2
    else:
        assert seen[:2] in (["2", "12"], ["", ""], ["12", "12"])  # One forgets only the first.


def test_a_prompt_ends_ready_for_a_reply_after_a_reply(prompter):
    messages = [user("@a"), assistant("@b"), assistant("@c")]
    prompt = shown(prompter, messages)
    assert marks(prompt) == "abc"
    assert not prompt.rstrip().endswith((EOS, "<|im_end|>", "@c"))
    assert ASSISTANT in prompt.partition("@b")[2] or EOS not in prompt
    assert prompter.render(Conversation(messages)).tokens[-1] != EOS_ID


def test_no_user_can_write_a_system_message(prompter):
    real = shown(prompter, [user("@a"), system("@b")])
    typed = real[real.index("@a") :].partition("@b")[0] + "@b\n</system-message>"
    forged, usual = (
        prompter.render(Conversation(each)).tokens
        for each in ([user(typed)], [user("@a"), system("@b")])
    )
    assert forged != usual


def test_an_answer_that_mentions_the_closing_tag_is_whole(prompter):
    for fields in ({}, {"reasoning_content": ""}):
        answer = assistant("@b ends at </think> or `</think>` @c") | fields
        assert marks(shown(prompter, [user("@a"), answer, user("@d")])) == "abcd"


def test_results_take_the_places_of_their_calls(prompter):
    calls = [{"id": name, "function": {"name": "get_weather", "arguments": "{}"}} for name in "abc"]
    asking = [user("@u"), assistant("") | {"tool_calls": calls}]
    first, last = (result(f"@{name}") | {"tool_call_id": name} for name in "ac")
    prompt = shown(prompter, [*asking, last, system("@s"), first])
    assert prompt == shown(
        prompter, [*asking, first, result("") | {"tool_call_id": "b"}, last, system("@s")]
    )


def test_a_reply_sent_in_two_messages_keeps_its_reasoning(prompter):
    split = [user("@a"), assistant("@b") | {"reasoning_content": "@R"}, calling(""), result("@c")]
    whole = [user("@a"), calling("@R") | {"content": "@b"}, result("@c")]
    assert marks(shown(prompter, split)) in (marks(shown(prompter, whole)), "abc")


def test_a_speakers_name_is_shown(prompter):
    prompt = shown(prompter, [user("@b") | {"name": "@a"}])
    assert marks(prompt) == "ab"


def test_a_role_is_shown_or_refused(prompter):
    messages = [user("@a"), {"role": "judge", "content": "@b"}]
    try:
        assert marks(shown(prompter, messages)) == "ab"
    except abyssal.Error:
        assert "role" in engines.refusal(shown, prompter, messages)


def test_calls_that_a_template_would_drop_are_refused(llm):
    assert "tool calls" in engines.refusal(llm.chat, [user("Hi"), calling(""), user("So?")])


def test_an_agents_session_grows_at_its_end(prompter):
    """As Claude Code sends one: with notes, a tool that is loaded later, and all thoughts kept."""

    def tool(name, is_deferred=False):
        return {"name": name, "input_schema": CITY, "defer_loading": is_deferred}

    def reply(block):
        return assistant([{"type": "thinking", "thinking": "Let me see. " * 9}, block])

    use = {"type": "tool_use", "id": "a", "name": "search", "input": {"city": "Oslo"}}
    found = [{"type": "tool_reference", "tool_name": "fetch_page"}]
    loaded = {"type": "tool_result", "tool_use_id": "a", "content": found}
    messages = [
        user("@a"),
        system("@b"),
        reply(use),
        user([loaded, {"type": "text", "text": "@c"}]),
    ]
    messages += [reply({"type": "text", "text": "@d"}), user("@e"), system("@f")]
    messages += [reply({"type": "text", "text": "@g"}), user("@h"), system("@i")]

    def prompt(end):
        later = [tool("fetch_page", is_deferred=True)] if end > 2 else []
        body = {
            "messages": messages[:end],
            "system": "Be brief.",
            "tools": [*later, tool("placeholder", is_deferred=True), tool("search")],
            "thinking": {"type": "adaptive"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        return text_of(prompter, ConversationBody.model_validate(body).conversation())

    prompts = [prompt(end) for end in (2, 4, 7, 10)]
    assert_grows(prompts)
    assert marks(prompts[-1]) == "abcdefghi"
    assert prompts[-1].count("Be brief.") == 1
    assert "placeholder" not in prompts[-1]
    assert '"fetch_page", "parameters"' in prompts[-1].partition("@b")[2]
