"""A browser, and a scripted server behind a prefix, on a name that is no secure context."""

import contextlib
import shutil

import chats
import pytest
from playwright.sync_api import expect, sync_playwright
from relay import PREFIX, relaying

import scripted
import servers

expect.set_options(timeout=servers.PATIENCE * 1000)


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium")
    assert program, "these tests need chromium on the PATH"
    names = f"MAP {chats.HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = [f"--host-resolver-rules={names}", "--no-proxy-server", "--disable-gpu"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    flags = ("--allow-host", chats.HOST, "--max-context", chats.CONTEXT)
    with scripted.staging(tmp_path_factory.mktemp("stage"), "v3.2", *flags) as running:
        yield running


@pytest.fixture
def relay(stage):
    with relaying(stage.server.port) as running:
        running.hold_at = chats.HOLD
        yield running
    assert [path for path in running.paths if not path.startswith(f"{PREFIX}/")] == []


@pytest.fixture
def visit(browser, relay):
    """Opens the page in a new browser profile, or else in a tab `beside` another.

    No script may fail there, and nothing may breach the content policy.
    """
    faults = []

    def note_breach(message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            faults.append(message.text)

    def open_page(url=None, beside=None, prelude="", **options):
        context = beside.page.context if beside else stack.enter_context(new_context(**options))
        page = context.new_page()
        page.set_default_timeout(servers.PATIENCE * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", note_breach)
        page.add_init_script(prelude)
        home = f"http://{chats.HOST}:{relay.server_port}{PREFIX}/"
        page.goto(beside.page.url if beside else url or home)
        return chats.Chat(page)

    def new_context(**options):
        return contextlib.closing(browser.new_context(reduced_motion="reduce", **options))

    with contextlib.ExitStack() as stack:
        yield open_page
    assert faults == []


@pytest.fixture
def chat(visit):
    return visit()
