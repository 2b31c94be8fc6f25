"""Uses the chat page as a person would."""

from playwright.sync_api import expect

# Chromium maps it to loopback, but trusts it no more than an address on a LAN.
HOST = "box.test"
CONTEXT = 2048
HOLD = "@"  # Where the relay holds a reply up.
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}


class Chat:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message")
        self.questions = page.locator(".question")
        self.answers = page.locator(".answer")
        self.answer = self.answers.last
        self.remark = page.locator(".remark").last
        self.notices = page.locator("#notices")
        self.titles = page.locator("#conversations a")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Control+Enter")

    def ask(self, text):
        self.send(text)
        self.wait_for_reply()

    def wait_for_reply(self):
        expect(self.page.get_by_role("status")).to_have_text("The reply is complete.")

    def pasted(self):
        self.box.fill("")
        self.box.press("Control+V")
        return self.box.input_value()

    def stored(self):
        return self.page.evaluate("({...localStorage})")
