"""What the grammar of each tool syntax lets a model write, in the model's usual tokens."""

import pytest
from tokenizers import AddedToken

import engines
import texts
from abyssal._chat.dialect import SYNTAXES as ALL
from abyssal._chat.guide import Guide, GuideCompiler
from abyssal._chat.json_calls import V31
from abyssal._chat.reply import ReplyFormat, ReplyParser, assemble
from abyssal._chat.schemas import MAX_PROPERTIES
from abyssal._chat.tagged_calls import DSML_V4, DSML_V32, GLM
from abyssal._chat.tools import make_offer
from abyssal._text.tokenizer import load_tokenizer
from replies import SYNTAXES, calls_of, dsml, dsml_v4, glm, parse, v31
from servers import CITY


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tags")
    rules = texts.write_tokenizer(folder)
    tags = sorted({tag for syntax in ALL for tag in syntax.markers})
    rules.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    rules.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


def format_for(syntax, *schemas, strict=True):
    """For a call that is required, of tools named f0, f1 and so on."""
    tools = [
        {"name": f"f{at}", "parameters": each, "strict": strict} for at, each in enumerate(schemas)
    ]
    return ReplyFormat("none", syntax, make_offer(tools, "required", parallel=True))


def guide_for(tokenizer, syntax, *schemas, strict=True):
    compiler = GuideCompiler(tokenizer, len(tokenizer.token_bytes), [texts.EOS_ID], ())
    guide = Guide(compiler, format_for(syntax, *schemas, strict=strict), None, strict)
    guide.compile()
    return guide


def admits(tokenizer, guide, text):
    allowed, latest = guide.follower(), None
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


@SYNTAXES
def test_a_closing_tag_may_stand_in_a_json_string(tokenizer, syntax, write):
    lines = {"anyOf": [{"type": "array"}, {"enum": ['5"']}]}
    schema = {"properties": {"lines": lines, "size": lines}}
    tags = "".join(syntax.markers) + "</｜DSML｜parameter>"
    calls = [("f0", {"lines": [tags, "\\", f'"{tags}'], "size": '5"'})] * 2
    text = write(calls)
    assert admits(tokenizer, guide_for(tokenizer, syntax, schema), text)
    for pieces in (text, [text]):
        parser = ReplyParser(format_for(syntax, schema))
        deltas = [delta for piece in pieces for delta in parser.push(piece)]
        assert calls_of(assemble(deltas + parser.push("", "finished"), "")) == calls


@SYNTAXES
def test_a_free_reply_may_end_in_its_reasoning_and_is_held_after_it(tokenizer, syntax, write):
    compiler = GuideCompiler(tokenizer, len(tokenizer.token_bytes), [texts.EOS_ID], ())
    offer = make_offer([{"name": "f0", "parameters": CITY, "strict": True}], "auto", parallel=True)
    guide = Guide(compiler, ReplyFormat("open", syntax, offer), None, strict=True)
    guide.compile()
    for text in ("Paris.", "So.</think>Paris.", "So.</think>" + write([("f0", {"city": "a"})])):
        assert admits(tokenizer, guide, text)
    assert not admits(tokenizer, guide, "So.</think>" + write([("f0", {"town": "a"})]))


TAGGED = pytest.mark.parametrize(
    ("syntax", "write"), [(DSML_V32, dsml), (GLM, glm)], ids=["dsml", "glm"]
)
INTEGER = {"type": "integer"}
POINT = {"type": "object", "properties": {"xy": INTEGER}, "required": ["xy"]}
KIDS = {"type": "array", "items": {"$ref": "#"}}
DEFINED = {"$defs": {"a b": POINT, "city": CITY}}


@TAGGED
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"type": "object", "properties": {"kids": KIDS}},
            {"kids": [{"kids": []}]},
            {"kids": [[]]},
        ),
        (
            {"properties": {"a": POINT, "b": {"$ref": "#/properties/a"}}},
            {"b": {"xy": 1}},
            {"b": {}},
        ),
        (
            {"properties": {"a": {"anyOf": [INTEGER]}, "b": {"$ref": "#/properties/a/anyOf/0"}}},
            {"b": 1},
            {"b": "x"},
        ),
        ({"properties": {"a": {"const": {"$ref": "#"}}}}, {"a": {"$ref": "#"}}, {"a": {}}),
        (
            {"properties": {"a": {"type": "object", "properties": {"title": KIDS}}}},
            {"a": {"title": []}},
            {"a": {"title": 1}},
        ),
        ({"$ref": "#/$defs/a%20b"} | DEFINED, {"xy": 1}, {"z": 1}),
        ({"allOf": [{"$ref": "#/$defs/city"}]} | DEFINED, {"city": "12"}, {}),
        (
            {"additionalProperties": INTEGER, "propertyNames": {"type": "string"}},
            {"a": 1},
            {"a": "no"},
        ),
        (
            POINT | {"additionalProperties": {"enum": ["1"]}},
            {"xy": 1, "xz": "1"},
            {"xy": 1, "z": 2},
        ),
        (
            {"properties": {"xy": INTEGER}, "additionalProperties": True},
            {"xy": 1, "x": [], "xyz": "a"},
            {"xy": "no"},
        ),
        ({"required": ["a"], "additionalProperties": INTEGER}, {"a": 1}, {"a": "no"}),
        ({"properties": {"a": False, "b": True}}, {"b": 1}, {"a": 1}),
    ],
)
def test_tagged_arguments_follow_the_whole_schema(tokenizer, syntax, write, schema, good, bad):
    guide, text = guide_for(tokenizer, syntax, schema), write([("f0", good)])
    assert admits(tokenizer, guide, text)
    assert not admits(tokenizer, guide, write([("f0", bad)]))
    deltas = ReplyParser(format_for(syntax, schema)).push(text, "finished")
    assert calls_of(assemble(deltas, "")) == [("f0", good)]


@TAGGED
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"anyOf": [POINT, CITY]}, "anyOf"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"allOf": [POINT, CITY]}}}, "allOf"),
        (POINT | {"minProperties": 2}, "minProperties"),
        (POINT | {"$ref": "#/$defs/city"} | DEFINED, "both beside and behind"),
        ({"$ref": "#"}, "to itself"),
        ({"$ref": "#/$defs/absent"}, "a pointer"),
        ({"properties": {"xy": {"$ref": "#anchor"}}}, "a pointer"),
        ({"required": ["xy"], "additionalProperties": False}, "required argument"),
    ],
)
def test_only_strict_refuses_what_tags_cannot_enforce(tokenizer, syntax, write, schema, cause):
    refusal = engines.refusal(guide_for, tokenizer, syntax, schema)
    assert refusal.startswith("the schema of the tool f0 cannot be enforced")
    assert cause in refusal
    guide = guide_for(tokenizer, syntax, schema, strict=False)
    assert admits(tokenizer, guide, write([("f0", {"xy": 1})]))


@TAGGED
def test_an_argument_costs_only_the_definitions_that_it_reaches(tokenizer, syntax, write):
    schema = {
        "properties": {f"p{at}": {"$ref": f"#/$defs/d{at}"} for at in range(400)},
        "$defs": {f"d{at}": INTEGER for at in range(4000)},
    }
    assert admits(tokenizer, guide_for(tokenizer, syntax, schema), write([("f0", {"p399": 1})]))
    schema["$defs"]["all"] = {"enum": [f"value {at}" for at in range(1000)]}
    schema["properties"] = {f"p{at}": {"$ref": "#/$defs/all"} for at in range(400)}
    assert "2000000 characters" in engines.refusal(guide_for, tokenizer, syntax, schema)


@SYNTAXES
def test_the_schemas_of_a_request_share_one_limit(tokenizer, syntax, write):
    schema = {"properties": {"a": INTEGER | {"$comment": "x" * 700_000}}}
    guide_for(tokenizer, syntax, schema, schema)
    refusal = engines.refusal(guide_for, tokenizer, syntax, schema, schema, schema, strict=False)
    assert "2000000 characters" in refusal


@pytest.mark.parametrize(("syntax", "write"), [(V31, v31), (DSML_V32, dsml)], ids=["v3.1", "dsml"])
def test_an_object_may_have_the_most_properties_all_optional(tokenizer, syntax, write):
    keys = [f"p{at}" for at in range(MAX_PROPERTIES)]
    guide = guide_for(tokenizer, syntax, {"properties": dict.fromkeys(keys, INTEGER)})
    assert admits(tokenizer, guide, write([("f0", {keys[1]: 1, keys[-1]: 2})]))


@pytest.mark.parametrize("schema", [None, {"properties": {}}, {"properties": {"a": INTEGER}}])
def test_a_call_without_arguments_may_have_a_blank_line(tokenizer, schema):
    guide, blank = guide_for(tokenizer, DSML_V4, schema), dsml_v4([("f0", {})])
    for text in (blank, blank.replace('">\n\n', '">\n')):
        assert admits(tokenizer, guide, text)
        assert not admits(tokenizer, guide_for(tokenizer, DSML_V4, CITY), text)
        assert calls_of(parse(text, DSML_V4, tools=[{"name": "f0"}])) == [("f0", {})]


def test_the_other_versions_block_is_read_but_never_forced(tokenizer):
    calls = [("f0", {"city": "Oslo"})] * 2
    for syntax, text in [(DSML_V4, dsml(calls)), (DSML_V32, dsml_v4(calls))]:
        assert not admits(tokenizer, guide_for(tokenizer, syntax, CITY), text)
        message = parse(text, syntax, tools=[{"name": "f0", "parameters": CITY}])
        assert (calls_of(message), message["content"]) == (calls, None)
