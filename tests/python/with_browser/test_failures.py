"""Each failure is explained, and loses no text."""

from chats import CONTEXT, HOLD, HOST
from playwright.sync_api import expect

import servers

LOST = "The server can't be reached"


def test_a_wrong_key_the_right_one_and_a_server_that_ends(visit):
    with servers.serving("demo", "--api-key", "secret") as server:
        chat = visit(f"http://{HOST}:{server.port}/")
        key = chat.page.get_by_role("textbox", name="API key")
        chat.button("Cancel").click()
        chat.send("What is 418 + 267?")
        key.fill("secre")
        key.press("Enter")
        expect(chat.page.get_by_text("That key is wrong.")).to_be_visible()
        key.fill("secret")
        key.press("Enter")
        chat.wait_for_reply()
        chat.page.reload()
        expect(chat.page.get_by_role("heading", level=1)).to_have_text("demo")
        assert "secret" not in str(chat.stored())

        other = visit(beside=chat)
        other.page.get_by_label("Remember it").check()
        other.page.get_by_role("textbox", name="API key").fill("secret")
        other.button("Connect").click()
        other.button("Settings").click()
        assert "secret" in str(other.stored())
        other.button("Forget the key").click()
        assert "secret" not in str(other.stored())
    chat.button("Retry").click()
    expect(chat.remark).to_contain_text(LOST)
    expect(chat.answer).to_have_text("The sum is 685.")


def test_a_connection_that_breaks_or_falls_silent(chat, stage, relay):
    stage.script({"story": f"Once upon{HOLD} a time."})
    chat.page.clock.install()
    chat.send("A story")
    expect(chat.answer).to_have_text("Once upon")
    chat.page.clock.fast_forward("02:00")
    expect(chat.remark).to_contain_text(LOST)

    stage.script({"story": f"Long ago{HOLD}, far away."})
    chat.button("Try again").click()
    expect(chat.answer).to_have_text("Long ago")
    relay.is_down = True
    relay.released.set()
    expect(chat.remark).to_contain_text(LOST)
    expect(chat.answer).to_have_text("Long ago")

    relay.is_down = False
    chat.button("Try again").click()
    expect(chat.answer).to_have_text(f"Long ago{HOLD}, far away.")


def test_a_server_that_is_busy_or_shutting_down(chat, stage):
    stage.script({"Hello": "Hi."})
    text = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\ndata: {"bro\n\n'
    ending = 'data: {"error": {"message": "shutting down", "type": "server_error"}}\n\n'
    cases = [
        (429, '{"error": {"message": "the queue is full"}}', "busy", "the queue is full"),
        (503, "<h1>A proxy's page</h1>", "can't answer", "HTTP status 503"),
        (200, text + ending, "can't answer", "shutting down"),
    ]
    replies = iter({"status": status, "body": body} for status, body, *_ in cases)
    chat.page.route("**/completions", lambda route: route.fulfill(**next(replies)), times=3)
    chat.send("Hello")
    for _, _, explanation, detail in cases:
        expect(chat.remark).to_contain_text(detail)
        expect(chat.remark).to_contain_text(explanation)
        expect(chat.answer).to_have_text("Half" if detail == "shutting down" else "")
        chat.button("Try again").click()
    expect(chat.answers).to_have_text(["Hi."])


def test_a_full_context(chat, stage):
    stage.script({"a": "Noted."})
    too_long, half = "a" * CONTEXT, "a" * (CONTEXT // 2)
    chat.send(too_long)
    expect(chat.remark).to_contain_text("This message is too long")
    chat.button("Edit the message").click()
    expect(chat.box).to_have_value(too_long)
    expect(chat.titles).to_have_count(0)

    chat.ask(half)
    chat.send(f"{half}!")
    expect(chat.remark).to_contain_text("no longer fits")
    chat.button("Leave out older messages").click()
    expect(chat.answers).to_have_text(["Noted.", "Noted."])
    expect(chat.page.get_by_text("no longer sees").last).to_be_visible()
    assert stage.requests()[-1]["body"]["messages"] == [{"role": "user", "content": f"{half}!"}]

    stage.script({"a": half})
    chat.send("And a long answer")
    expect(chat.remark).to_contain_text("context is full")
