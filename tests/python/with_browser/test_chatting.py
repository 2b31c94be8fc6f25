"""Asking, reading, stopping and setting things, by keyboard and by touch."""

from pathlib import Path

from chats import CONTEXT, HOLD, PHONE
from playwright.sync_api import expect

import servers


def test_an_answer_streams_and_its_reasoning_folds(chat, stage, relay):
    stage.script({"tides": f"The **moon** 月 pulls{HOLD} the sea."})
    assert not chat.page.evaluate("isSecureContext")
    thought = chat.page.get_by_text("Thought 0.")
    chat.page.get_by_label("Thinking").select_option("On")
    chat.send("Why are there tides?")
    expect(chat.answer).to_have_text("The moon 月 pulls")
    expect(thought).to_be_hidden()
    chat.page.get_by_text("Reasoning").click()
    chat.answer.locator("strong").select_text()

    relay.released.set()
    chat.wait_for_reply()
    expect(chat.answer).to_have_text(f"The moon 月 pulls{HOLD} the sea.")
    expect(thought).to_be_visible()
    assert chat.page.evaluate("getSelection().toString()") == "moon"
    [(prompt, _, generated)] = stage.counts()
    expect(chat.page.locator(".speed")).to_contain_text(f"{generated} tokens · ")
    expect(chat.page.locator("#context")).to_have_text(f"{prompt + generated} / {CONTEXT:,}")


def test_stop_keeps_the_text_and_retry_replaces_it(chat, stage, relay):
    stage.script({"count": f"One, two{HOLD}, three."})
    chat.send("Please count")
    expect(chat.answer).to_have_text("One, two")
    chat.send("Too soon")
    chat.page.keyboard.press("Escape")
    expect(chat.remark).to_have_text("Stopped.")
    expect(chat.answer).to_have_text("One, two")
    expect(chat.box).to_have_value("Too soon")
    assert relay.hung_up.wait(servers.PATIENCE)
    prompt = stage.counts()[0][0]
    expect(chat.page.locator("#context")).to_have_text(f"{prompt + len('One, two')} / {CONTEXT:,}")

    stage.script({"count": f"Eins{HOLD}, zwei."})
    chat.button("Retry").click()
    expect(chat.answers).to_have_text(["Eins"])
    assert stage.requests()[0]["body"]["messages"] == [{"role": "user", "content": "Please count"}]
    chat.button("Stop").click()
    expect(chat.remark).to_have_text("Stopped.")


def test_settings_reach_the_model_and_stay_with_their_conversation(chat, stage):
    stage.script({"first": "Aye, captain."})
    chat.button("Settings").click()
    chat.page.get_by_label("System prompt").fill("Be a pirate.")
    for label, value in {"Temperature": "0", "Top-p": "7", "Max tokens": "3"}.items():
        chat.page.get_by_label(label).fill(value)
    chat.button("Done").click()
    expect(chat.page.get_by_label("Top-p")).to_be_focused()
    chat.page.keyboard.press("Escape")
    chat.page.get_by_label("Thinking").select_option("Off")
    chat.send("The first")
    expect(chat.remark).to_have_text("Cut short by the Max tokens setting.")
    body = stage.requests()[0]["body"]
    assert body["messages"][0] == {"role": "system", "content": "Be a pirate."}
    assert (body["temperature"], body["enable_thinking"], "top_p" in body) == (0, False, False)

    chat.button("New chat").click()
    chat.button("Settings").click()
    expect(chat.page.get_by_label("Max tokens")).to_have_value("3")
    chat.button("Reset sampling").click()
    chat.button("Done").click()
    chat.ask("Another first")
    chat.titles.last.click()
    chat.send("More")
    expect(chat.answers).to_have_text(["Aye", "Aye"])
    said = [message["content"] for message in stage.requests()[-1]["body"]["messages"]]
    assert said == ["Be a pirate.", "The first", "Aye", "More"]


def test_the_keyboard_reaches_everything(chat, stage):
    stage.script({"lines": "Run:\n```sh\nmake\n\tall\n```"})
    keyboard = chat.page.keyboard
    expect(chat.box).to_be_focused()
    keyboard.type("Two")
    keyboard.press("Shift+Enter")
    keyboard.type("lines ")
    method = chat.page.context.new_cdp_session(chat.page)
    method.send("Input.imeSetComposition", {"text": "umi", "selectionStart": 3, "selectionEnd": 3})
    method.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    method.send("Input.insertText", {"text": "海"})
    expect(chat.box).to_have_value("Two\nlines 海")
    keyboard.press("Enter")
    chat.wait_for_reply()

    names = ["Copy the reply", "Copy the code", "Settings", "New chat", "Skip to the message box"]
    for name in names:
        for _ in range(6):
            keyboard.press("Shift+Tab")
            if chat.button(name).evaluate("button => button === document.activeElement"):
                break
        expect(chat.button(name)).to_be_focused()
        expect(chat.button(name)).to_have_css("outline-style", "solid")
        if name == "Copy the code":
            keyboard.press("Enter")
    keyboard.press("Enter")
    expect(chat.box).to_be_focused()
    assert chat.pasted() == "make\n\tall"


def test_on_a_phone(visit, stage, relay):
    wide = f"{'w' * 80}\n\n```\n{'x ' * 80}\n```\n{'|a' * 12}|\n{'|-' * 12}|\n"
    stage.script({"wide": wide + "- item\n" * 30 + HOLD + "\n\nend" * 9})
    chat = visit(**PHONE)
    chat.box.fill("Something wide")
    chat.box.press("Enter")
    expect(chat.box).to_have_value("Something wide\n")
    chat.button("Send").tap()
    expect(chat.answer.locator("li").nth(29)).to_be_in_viewport()
    scroller = chat.page.get_by_role("region", name="Conversation")
    assert scroller.evaluate("element => element.scrollWidth") <= PHONE["viewport"]["width"]
    assert chat.answer.evaluate("element => element.scrollWidth <= element.clientWidth")

    scroller.evaluate("element => element.scrollTo(0, 0)")
    relay.released.set()
    chat.wait_for_reply()
    expect(chat.questions).to_be_in_viewport()
    chat.button("Go to the latest text").tap()
    expect(chat.button("Retry")).to_be_in_viewport()

    with chat.page.expect_download() as saved:
        chat.button("Download as Markdown").tap()
    assert f"## Answer\n\n{wide}" in Path(saved.value.path()).read_text()
    expect(chat.titles).to_be_hidden()
    chat.button("Conversations").tap()
    expect(chat.titles).to_be_visible()
    chat.page.keyboard.press("Escape")
    expect(chat.button("Conversations")).to_be_focused()
