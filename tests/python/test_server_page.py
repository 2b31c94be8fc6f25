"""How the chat page is served. `with_browser` uses it."""

import re

import pytest

import servers


@pytest.fixture(scope="module")
def locked():
    with servers.serving("demo", "--api-key", "secret") as server:
        yield server


def test_the_page_needs_no_key_and_opens_nothing_else(locked):
    page = locked.http.get("/")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    assert page.headers["content-security-policy"].startswith("default-src 'none'; ")
    files = set(re.findall(r'"(static/[^"]+)"', page.text))
    assert {locked.http.get(file).status_code for file in files} == {200}
    assert locked.http.head("/").status_code == 200
    for path in ("/v1/models", "/static", "/static/absent.js", "/static/..%2Fpage.py"):
        servers.error_message(locked.http.get(path), 401)
    servers.error_message(
        locked.http.get("/static/..%2Fpage.py", headers={"x-api-key": "secret"}), 404
    )
    locked.wait_for_log("status=404")
    assert "status=200" not in locked.log()


def test_only_its_own_page_may_call_without_being_named(server):
    def status(origin, host, site="cross-site"):
        headers = {"origin": origin, "host": host, "sec-fetch-site": site}
        return server.http.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code

    assert status("http://10.0.0.7:8000", "10.0.0.7:8000") == 200
    assert status("https://proxy.example", "127.0.0.1:8000", "same-origin") == 200
    assert status("http://10.0.0.7:8001", "10.0.0.7:8000", "same-site") == 403
    assert status("null", "10.0.0.7:8000") == 403
    # A site that has pointed its name at this machine.
    assert status("http://site.example", "site.example", "same-origin") == 403
    assert server.http.get("/", headers={"host": "site.example"}).status_code == 403
