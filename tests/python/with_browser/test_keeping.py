"""Conversations outlast reloads, other tabs and a store that fails."""

import json
from pathlib import Path

import pytest
from chats import HOLD
from playwright.sync_api import expect
from relay import PREFIX

RECORDS = f"abyssal:{PREFIX}/:chat:"
# As browsers hold it, so it must never change.
VERSION_1 = """{"version":1,"updated":1798867200000,"firstSent":1,
"settings":{"system":"Be brief.","thinking":"off","sampling":{"top_k":5}},"turns":[
{"question":"Old","reasoning":"Hm.","answer":"*Kept*","ending":"stop","tokens":4,"speed":9.5,
"context":30},{"question":"Newer","reasoning":"","answer":"Cut","ending":"stopped","tokens":1,
"speed":2,"context":0}]}"""
FILL = """for (let size = 1 << 23, n = 0; size; ) {
    try { localStorage.setItem(n++, "x".repeat(size)) } catch { size >>= 1 }
}"""
FORBID = """for (const name of ["localStorage", "sessionStorage"])
    Object.defineProperty(window, name, {get() { throw new DOMException("", "SecurityError") }})"""


def test_a_reload_keeps_replies_and_the_draft(chat, stage):
    stage.script({"first": "Whole.", "second": f"Half{HOLD} more."})
    chat.ask("The first")
    chat.send("The second")
    expect(chat.answer).to_have_text("Half")
    chat.box.fill("Not yet sent")
    chat.page.reload()
    expect(chat.answers).to_have_text(["Whole.", "Half"])
    expect(chat.remark).to_contain_text("interrupted")
    expect(chat.box).to_have_value("Not yet sent")

    chat.button("New chat").click()
    expect(chat.box).to_have_value("")
    chat.page.go_back()
    expect(chat.box).to_have_value("Not yet sent")
    chat.button("Delete “The first”").click()
    expect(chat.answers).to_have_count(0)
    assert chat.stored() == {}
    chat.button("Undo").click()
    expect(chat.answers).to_have_text(["Whole.", "Half"])
    assert [json.loads(each)["version"] for each in chat.stored().values()] == [1]


def test_version_1_opens_and_other_records_are_left_alone(visit, stage):
    stage.script({"Next": "Yes."})
    later = VERSION_1.replace('"version":1', '"version":99')
    others = {f"{RECORDS}b": later, f"{RECORDS}c": '{"version":1}', f"{RECORDS}d": "{"}
    records = json.dumps({f"{RECORDS}a": VERSION_1} | others)
    chat = visit(prelude=f"Object.assign(localStorage, {records})")
    expect(chat.notices).to_contain_text("damaged or from a later version")
    chat.titles.click()
    chat.ask("Next")
    expect(chat.answers).to_have_text(["Kept", "Cut", "Yes."])
    body = stage.requests()[0]["body"]
    assert [each["content"] for each in body["messages"]] == ["Be brief.", "Newer", "Cut", "Next"]
    assert (body["top_k"], body["enable_thinking"]) == (5, False)
    assert others.items() < chat.stored().items()


def test_two_tabs_follow_each_other_and_overwrite_nothing(visit, stage, relay):
    stage.script({"Start": "Begun.", "Left": f"Slow{HOLD} reply.", "Right": "Quick."})
    left = visit()
    left.ask("Start")
    right = visit(beside=left)
    left.send("Left")
    expect(right.answers).to_have_text(["Begun.", "Slow"])
    right.ask("Right")
    relay.released.set()
    left.wait_for_reply()
    expect(left.notices).to_contain_text("Both versions")
    expect(right.titles).to_have_count(2)
    kept = [json.loads(record)["turns"][-1]["answer"] for record in left.stored().values()]
    assert sorted(kept) == ["Quick.", f"Slow{HOLD} reply."]

    left.page.locator("li:not(:has([aria-current]))").get_by_role("button").click()
    expect(right.notices).to_contain_text("Another tab deleted")
    right.button("Keep it").click()
    expect(left.titles).to_have_count(2)


@pytest.mark.parametrize("prelude", [FILL, FORBID], ids=["full", "forbidden"])
def test_a_store_that_fails_is_reported(visit, stage, prelude):
    stage.script({"Precious": "Words."})
    chat = visit(prelude=prelude)
    chat.ask("Precious")
    expect(chat.notices).to_contain_text("will be lost with this tab")
    with chat.page.expect_download() as saved:
        chat.button("Download").click()
    assert "Words." in Path(saved.value.path()).read_text()
    with chat.page.expect_event("dialog") as warning:
        chat.page.close(run_before_unload=True)
    assert warning.value.type == "beforeunload"
    warning.value.dismiss()
    if prelude == FILL:
        chat.page.evaluate("localStorage.clear()")
        chat.ask("Precious too")
        expect(chat.notices).to_be_empty()
        assert "Precious too" in str(chat.stored())
