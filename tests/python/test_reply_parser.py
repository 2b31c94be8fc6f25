"""Replies in every syntax, cut into pieces in every way."""

import pytest

from abyssal._chat.json_calls import QWEN, R1
from abyssal._chat.reply import ReplyFormat, ReplyParser
from abyssal._chat.tagged_calls import GLM
from abyssal._chat.tools import make_offer
from replies import AWKWARD, CALLS, SYNTAXES, TOOLS, calls_of, parse, qwen


@SYNTAXES
def test_every_cut_gives_the_same_message(syntax, write):
    text = "a < b </th\n</think>\n\nI <will> look." + write(CALLS)
    whole = parse([text], syntax, "open")
    assert (whole["reasoning_content"], whole["content"]) == ("a < b </th\n", "I <will> look.")
    assert calls_of(whole) == CALLS
    assert parse(text, syntax, "open") == whole
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]], syntax, "open") == whole


@SYNTAXES
def test_a_long_call_is_given_whole_or_not_at_all(syntax, write):
    calls = [("files.write", {"text": AWKWARD * 500}), ("now", {})]
    text = "So." + write(calls)
    assert calls_of(parse(text, syntax)) == calls
    parser = ReplyParser(ReplyFormat("none", syntax, make_offer(TOOLS, None, True)))
    assert [delta.text for delta in parser.push(text[: len(text) // 2])] == ["So."]


@SYNTAXES
def test_only_the_first_call_when_parallel_ones_are_off(syntax, write):
    assert calls_of(parse(write(CALLS), syntax, parallel=False)) == CALLS[:1]


@SYNTAXES
def test_only_its_neighbours_slip_into_qwens_syntax(syntax, write):
    assert calls_of(parse(qwen(CALLS), syntax)) == (CALLS if syntax in (R1, GLM, QWEN) else [])


@SYNTAXES
@pytest.mark.parametrize(
    "before",
    [
        "It has an unclosed ``` fence.\n",
        "```py\ns.split('```')\n```\n",
        "Escape the ` mark.",
        "So: ```sh\nls```",
    ],
)
def test_stray_backticks_hide_no_call(syntax, write, before):
    assert calls_of(parse(before + write(CALLS), syntax)) == CALLS


@SYNTAXES
def test_a_call_inside_a_sentence_or_a_json_answer_is_text(syntax, write):
    call = write([("now", {})]).strip()
    text = f"The log has {call} in it."
    assert parse(text, syntax) == {"role": "assistant", "content": text}
    parser = ReplyParser(ReplyFormat("none", syntax, make_offer(TOOLS, None, True), is_json=True))
    assert {delta.kind for delta in parser.push(f'["\n{call}\n"]', "finished")} == {"content"}


@SYNTAXES
@pytest.mark.parametrize(
    "frame",
    [
        "It opens with {tag} and more.",
        "So: `{call}`.",
        "```\n{call}\n```",
        "~~~\n{call}\n~~~",
        "````\n```\n{call}\n```\n````",
        "`` `{call}` ``",
    ],
)
def test_a_mention_is_text_and_hides_no_call(syntax, write, frame):
    mention = frame.format(tag=syntax.trigger, call=write([("now", {})]).replace("\n", ""))
    assert parse(mention, syntax) == {"role": "assistant", "content": mention}
    assert not calls_of(parse([mention], syntax, tools=[{"name": "now", "strict": True}]))
    message = parse(mention + "\n" + write(CALLS), syntax)
    assert (message["content"], calls_of(message)) == (mention, CALLS)


@SYNTAXES
def test_prose_streams_on_after_a_mention(syntax, write):
    parser = ReplyParser(ReplyFormat("none", syntax, make_offer(TOOLS, None, True)))
    text = f"See {syntax.trigger} there. " + "More. " * 100
    assert "".join(delta.text for delta in parser.push(text)) == text


@SYNTAXES
def test_a_value_may_hold_tags_and_whole_examples(syntax, write):
    example = write([("files.write", {"text": "inner"})] * 2)
    for value in (example, f"a {example} b", *(f"is {tag} one" for tag in syntax.markers)):
        calls = [("files.write", {"text": value, "count": 1})]
        assert calls_of(parse([write(calls)], syntax)) == calls


@SYNTAXES
def test_calls_in_reasoning_count_only_if_they_end_the_reply(syntax, write):
    draft, real = write([("now", {})]), write(CALLS[:1])
    for ending in ("", "</think>\n"):
        message = parse(f"Or {draft} no.{real}{ending}", syntax, "open")
        assert message["reasoning_content"].rstrip() == f"Or {draft} no."
        assert (message["content"], calls_of(message)) == (None, CALLS[:1])
    message = parse(f"Or {draft}</think>No.", syntax, "open")
    assert message == {"role": "assistant", "reasoning_content": f"Or {draft}", "content": "No."}
    assert not calls_of(parse(f"Or {draft}", syntax, "open", "cut"))


@SYNTAXES
def test_text_after_calls_is_kept_up_to_a_stop_string(syntax, write):
    message = parse(write(CALLS) + "\nDone. END more", syntax, stops=["END", "a href"])
    assert (message["content"], calls_of(message)) == ("Done. ", CALLS)


@pytest.mark.parametrize(
    ("reasoning", "text", "ending", "expected"),
    [
        ("open", "why</think>so", "finished", ("why", "so")),
        ("open", "<think>\nwhy</think>so", "finished", ("why", "so")),
        ("open", "why </thi", "cut", ("why </thi", "")),
        ("open", "Paris.", "finished", ("Paris.", "Paris.")),
        ("possible", "<think>why", "finished", ("why", "")),
        ("possible", "\n<think>why</think>\n\nso", "finished", ("why", "so")),
        ("possible", "\n<this> <think>", "finished", (None, "\n<this> <think>")),
        ("none", "<think>a</think>", "finished", (None, "<think>a</think>")),
    ],
)
def test_where_the_reasoning_is(reasoning, text, ending, expected):
    for pieces in (text, [text]):
        message = parse(pieces, None, reasoning, ending)
        assert (message.get("reasoning_content"), message["content"]) == expected


def test_the_stop_string_that_is_complete_first_wins():
    text = "abcd</think>aab abcd"
    for pieces in (text, [text]):
        message = parse(pieces, None, "open", stops=["abcd", "bc"])
        assert (message["reasoning_content"], message["content"]) == ("abcd", "aab a")
