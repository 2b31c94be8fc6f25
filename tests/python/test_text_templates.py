import json
import shutil

import pytest

import texts
from abyssal import Error
from abyssal._sandbox import pool
from abyssal._text.template import load_chat_template
from texts import ASSISTANT, BOS, EOS, USER, assistant, user

CONVERSATION = [{"role": "system", "content": "S"}, user("U"), assistant("A"), user("V")]


@pytest.fixture
def template_of(tmp_path):
    def load(source):
        texts.write_config(tmp_path, {"bos_token": BOS, "eos_token": EOS, "chat_template": source})
        return load_chat_template(tmp_path)

    return load


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    texts.write_tokenizer(folder)
    return load_chat_template(folder)


def test_a_conversation_ends_ready_for_a_reply(template):
    assert template.render(CONVERSATION) == f"{BOS}S{USER}U{ASSISTANT}A{EOS}{USER}V{ASSISTANT}"


def test_arguments_reach_the_template(template):
    assert template.render([user("U")], arguments={"thinking": True}).endswith("<think>")


def test_a_continued_message_is_left_open(template):
    messages = [user("U"), assistant("Well, ")]
    prompt = template.render(messages, continue_final_message=True)
    assert prompt == f"{BOS}{USER}U{ASSISTANT}Well, "
    assert messages[-1] == assistant("Well, ")


def test_a_continued_message_is_trimmed_if_the_template_trims(template_of):
    template = template_of("{{ messages[-1].content | trim }}<end>")
    assert template.render([assistant("Well, ")], continue_final_message=True) == "Well,"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("{{ {'z': 'é<', 'a': [1, none]} | tojson }}", '{"z": "é<", "a": [1, null]}'),
        ("{{ ['é'] | tojson(ensure_ascii=true, indent=1) }}", '[\n "\\u00e9"\n]'),
        ("{% for i in range(9) %}{{ i }}{% if i %}{% break %}{% endif %}{% endfor %}", "01"),
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{{ strftime_now('%Y') | length }} {{ tools is none }}", "4 True"),
    ],
)
def test_the_dialect_is_that_of_transformers(template_of, source, expected):
    assert template_of(source).render([user("U")]) == expected


def test_templates_are_looked_for_in_order(tmp_path):
    assert load_chat_template(tmp_path) is None
    for name in ("chat_template.json", "tokenizer_config.json", "chat_template.jinja"):
        content = json.dumps({"chat_template": name}) if name.endswith(".json") else name
        (tmp_path / name).write_text(content)
        assert load_chat_template(tmp_path).render([user("U")]) == name


def test_tools_choose_among_named_templates(template_of):
    template = template_of([{"name": name, "template": name} for name in ("tool_use", "default")])
    assert template.render([user("U")]) == "default"
    assert template.render([user("U")], arguments={"tools": [{}]}) == "tool_use"


@pytest.mark.parametrize("entry", [7, [7], [{"name": "rag", "template": "a"}]])
def test_a_malformed_entry_is_named(template_of, entry):
    with pytest.raises(Error, match=r"tokenizer_config\.json: chat_template"):
        template_of(entry)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must\nalternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.sys.exit() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "recursion"),
        ("{{ 'a' * 10**10 }}", "too much memory"),
        ("{{ 'a' | center(10**10) }}", "too much memory"),
        ("{{ 'a' * 10**7 }}", "too long"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_template_gives_an_error(template_of, source, cause):
    with pytest.raises(Error, match=rf"tokenizer_config\.json: the chat template.*{cause}"):
        template_of(source).render([user("U")])


@pytest.mark.parametrize(
    "endless",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** (messages | length * 99)) }}",
    ],
)
def test_an_endless_template_is_stopped_and_the_next_call_works(template_of, monkeypatch, endless):
    monkeypatch.setattr(pool, "_CPU_SECONDS", 0.5)
    template = template_of("{% if endless %}" + endless + "{% endif %}done")
    with pytest.raises(Error, match="ran for more than"):
        template.render([user("U")], arguments={"endless": True})
    assert template.render([user("U")]) == "done"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "a list of messages"),
        (user("U"), "a list of messages"),
        ([], "empty"),
        (["hello"], r"messages\[0\]"),
        ([{"content": "U"}], "role"),
        ([user("U"), {"role": "user", "text": "V"}], r"content of messages\[1\]"),
        ([user(7)], "content"),
        ([user("\ud800")], "surrogate"),
        ([user("U") | {"extra": object()}], "JSON"),
    ],
)
def test_bad_messages_are_refused(template, messages, cause):
    with pytest.raises(Error, match=cause):
        template.render(messages)


def test_the_published_v31_template(tmp_path, published_data):
    config = published_data / "tokenizer" / "deepseek-v3.1.tokenizer_config.json"
    shutil.copy(config, tmp_path / "tokenizer_config.json")
    template = load_chat_template(tmp_path)
    history = f"{BOS}S{USER}U{ASSISTANT}</think>A{EOS}{USER}V{ASSISTANT}"
    assert template.render(CONVERSATION) == f"{history}</think>"
    assert template.render(CONVERSATION, arguments={"thinking": True}) == f"{history}<think>"


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("GLM-4.7-Flash", "[gMASK]<sop><|system|>S<|user|>U", "<|user|>V<|assistant|><think>"),
        (
            "moonshotai-Kimi-K2",
            "<|im_system|>system<|im_middle|>S<|im_end|><|im_user|>user<|im_middle|>U<|im_end|>",
            "V<|im_end|><|im_assistant|>assistant<|im_middle|>",
        ),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", f"{BOS}S{USER}U", f"V{ASSISTANT}<think>\n"),
    ],
)
def test_published_templates_frame_a_conversation(template_of, published_data, name, start, end):
    source = (published_data / "templates" / f"llamacpp-{name}.jinja").read_text()
    prompt = template_of(source).render(CONVERSATION)
    assert prompt.startswith(start)
    assert prompt.endswith(end)


def test_every_published_template_renders_a_tool_loop(template_of, published_data):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    call = {"id": "functions.weather:0", "type": "function", "function": function}
    messages = [
        user("Is it cold?"),
        assistant("") | {"tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "minus four"},
    ]
    paths = sorted((published_data / "templates").glob("*.jinja"))
    assert paths
    for path in paths:
        prompt = template_of(path.read_text()).render(messages)
        assert "minus four" in prompt, path.name
        assert prompt.count(BOS) <= 1, path.name
