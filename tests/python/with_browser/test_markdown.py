"""What a model's text becomes, and what it never does."""

import re
import select
import socket

import pytest
from playwright.sync_api import Error, expect

# Markdown, and its elements without their attributes.
CASES = {
    "*a* **b** ***c*** ~~d~~ _e_": "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> "
    "<del>d</del> <em>e</em></p>",
    "**a (*b*)** **注意：**文字": "<p><strong>a (<em>b</em>)</strong> "  # noqa: RUF001
    "<strong>注意：</strong>文字</p>",  # noqa: RUF001
    r"a_b_c 2*3*4 x**2 * y \*z\* f(*a, **b)": "<p>a_b_c 2*3*4 x**2 * y *z* f(*a, **b)</p>",
    r"\(a_1 *b* \{\) $$_c_$$": r"<p>\(a_1 *b* \{\) $$_c_$$</p>",
    "`*a*` `` ` `` `open": "<p><code>*a*</code> <code>`</code> `open</p>",
    "# A\nb\nc\n\n---\n#d": "<h3>A</h3><p>b\nc</p><hr><p>#d</p>",
    "1. a\n  - b\n\n2. c\n\nd": "<ol><li><p>a</p><ul><li><p>b</p></li></ul></li>"
    "<li><p>c</p></li></ol><p>d</p>",
    "- [x] a\n  ````py\n  ```\n    b\n  ````": "<ul><li><p>☑ a</p><div><div><span>py</span>"
    "<button>Copy</button></div><pre><code>```\n  b</code></pre></div></li></ul>",
    "> a\n> > b\n\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "x\n|a|b|\n|-|-:|\n|`\\|`|1<br>2|3|": "<p>x</p><div><table><thead><tr><th>a</th><th>b</th>"
    "</tr></thead><tbody><tr><td><code>|</code></td><td>1\n2 | 3</td></tr></tbody></table></div>",
    "[*a*](http://a.test/(b)) (http://c.test/d_e). [f]": "<p><a><em>a</em></a> "
    "(<a>http://c.test/d_e</a>). [f]</p>",
    "[![a](http://a.test)](http://b.test)": "<p><a>Image: a</a></p>",
}
# Repeated, these would overflow the stack or flood the page, or stall a quadratic parser.
LOOPS = ["[", "[a](", "![a](b", "*a ", "**a *b _c ", "\\(", "> ", "- ", "\n", " ", "~", "[a]"]
LOOPS += ["a|", "|a|\n|-|\n", "`a` ", "http://a.test/(", "1. a\n   "]
DRAW = """async ([texts, isStreamed]) => {
    const {drawMarkdown} = await import("./static/markdown.js");
    return texts.map((text) => {
        const element = document.createElement("div");
        for (let end = isStreamed ? 0 : text.length; end <= text.length; end++)
            drawMarkdown(element, text.slice(0, end));
        return element.innerHTML;
    });
}"""
DRAW_LOOP = """async (loop) => {
    const {drawMarkdown} = await import("./static/markdown.js");
    const element = document.createElement("div");
    drawMarkdown(element, loop.repeat(4e5 / loop.length) + " END");
    return [element.querySelectorAll("*").length, element.textContent.includes("END")];
}"""


def test_markdown_is_drawn_alike_whole_and_streamed(chat):
    whole = chat.page.evaluate(DRAW, [list(CASES), False])
    assert [re.sub(r"<(\w+) [^>]*>", r"<\1>", html) for html in whole] == list(CASES.values())
    assert chat.page.evaluate(DRAW, [list(CASES), True]) == whole


def test_a_model_in_a_loop_makes_a_bounded_page(chat):
    for loop in LOOPS:
        elements, is_whole = chat.page.evaluate(DRAW_LOOP, loop)
        assert (elements < 50_000, is_whole) == (True, True), loop


@pytest.mark.parametrize("bypass_csp", [False, True], ids=["with the policy", "without"])
def test_a_reply_runs_nothing_and_loads_nothing(visit, stage, bypass_csp):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/x"
        inert = [
            "<script>ran = 1</script>",
            f'<img src="{url}" onerror="ran = 1">',
            f'<link rel="stylesheet" href="{url}"><iframe src="{url}"></iframe>',
            "[a](javascript:ran=1) [b](JaVaScRiPt:ran=1) [c](\x01javascript:ran=1)",
            "[d](data:text/html,x) ![e](static/icon.svg) [f](/v1/models) <javascript:ran=1>",
        ]
        linked = [f"![secret]({url})", f'[g]({url}"onfocus="ran=1)', f"```<img src={url}>\n```"]
        stage.script({"Hi": "\n\n".join(inert + linked)})
        chat = visit(bypass_csp=bypass_csp)
        chat.ask(f"<img src={url}> Hi")
        for text in inert:
            shown = text.replace(url, "URL")
            assert shown in chat.answer.inner_text().replace(url, "URL")
        expect(chat.titles).to_have_text(f"<img src={url}> Hi")
        expect(chat.answer.get_by_role("link", name="Image: secret")).to_have_attribute("href", url)
        elements = chat.answer.locator("*").evaluate_all(
            "all => all.map((each) => [each.localName, each.getAttributeNames(), each.href])"
        )
        assert {tag for tag, *_ in elements} == {"p", "a", "div", "span", "button", "pre", "code"}
        for _, attributes, address in (each for each in elements if each[0] == "a"):
            assert attributes == ["href", "title", "target", "rel"]
            assert address.startswith(url)
        assert chat.page.evaluate("window.ran") is None
        assert select.select([listener], [], [], 0)[0] == []


def test_the_policy_would_stop_a_fault_of_the_page(browser, stage):
    with browser.new_page() as page, socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/x"
        page.goto(stage.server.url)
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")
        for load in ("fetch(url)", "import(url)", "Object.assign(new Image, {src: url}).decode()"):
            with page.expect_console_message(lambda said: "Content Security Policy" in said.text):
                page.evaluate(f"(url) => {load}.catch(() => {{}})", url)
        assert select.select([listener], [], [], 0)[0] == []
