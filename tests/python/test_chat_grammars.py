"""What the grammar of each tool syntax lets a model write, in the model's usual tokens."""

import pytest
from tokenizers import AddedToken

import texts
from abyssal._chat.dialect import SYNTAXES as ALL
from abyssal._chat.guide import GuideCompiler
from abyssal._chat.reply import ReplyFormat
from abyssal._chat.tools import make_offer
from abyssal._text.tokenizer import load_tokenizer
from servers import CITY
from test_reply_parser import SYNTAXES


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tags")
    rules = texts.write_tokenizer(folder)
    tags = sorted({tag for syntax in ALL for tag in syntax.markers})
    rules.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    rules.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


def guide_for(tokenizer, syntax, *schemas, strict=True):
    """For a call that is required, of tools named f0, f1 and so on."""
    tools = [
        {"name": f"f{at}", "parameters": each, "strict": strict} for at, each in enumerate(schemas)
    ]
    format = ReplyFormat("none", syntax, make_offer(tools, "required", parallel=True))
    compiler = GuideCompiler(tokenizer, len(tokenizer.token_bytes), [texts.EOS_ID], ())
    return compiler.compile(format, None, strict)


def admits(tokenizer, guide, text):
    allowed, latest = guide.constraint(), None
    for token in [*tokenizer.encode(text), texts.EOS_ID]:
        if not allowed(latest)[token // 8] >> token % 8 & 1:
            return False
        latest = token
    return True


@SYNTAXES
@pytest.mark.parametrize("count", [1, 2])
def test_calls_pass_in_the_tokens_of_their_tags(tokenizer, syntax, write, count):
    guide = guide_for(tokenizer, syntax, CITY)
    assert admits(tokenizer, guide, write([("f0", {"city": "the thing"})] * count))
    assert not admits(tokenizer, guide, write([("f0", {"town": "the thing"})] * count))
