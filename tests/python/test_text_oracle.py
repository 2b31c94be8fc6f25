"""Token ids against those of transformers, and a trained model from the hub."""

import json

import pytest

import abyssal
import commands
import texts
from abyssal._text.template import load_chat_template
from texts import SAMPLES, assistant, user

pytestmark = pytest.mark.oracle

CONVERSATIONS = [
    *([user(text)] for text in SAMPLES),
    [{"role": "system", "content": "Be brief."}, user("Hi"), assistant("Hello."), user("Bye")],
]


def oracle_for(model):
    import transformers  # Only the oracle tests have it.

    return transformers.AutoTokenizer.from_pretrained(model)


def assert_same_ids(llm, oracle, missing_bos=()):
    for text in SAMPLES:
        ids = oracle(text).input_ids
        assert llm.tokenize(text) == [*missing_bos, *ids]
        assert llm.detokenize(ids) == oracle.decode(ids, skip_special_tokens=True)
    for messages in CONVERSATIONS:
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True)
        assert llm.apply_chat_template(messages) == expected["input_ids"]
    unfinished = [user("Count."), assistant("One, two, ")]
    expected = oracle.apply_chat_template(unfinished, continue_final_message=True)
    assert llm.apply_chat_template(unfinished, continue_final_message=True) == expected["input_ids"]


@pytest.fixture(scope="module")
def trained(hub_model):
    return abyssal.LLM(hub_model, weights="q4")


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize("add_bos_token", [True, False])
def test_ids_of_a_deepseek_style_tokenizer(tmp_path, adds_bos, add_bos_token):
    texts.write_model(tmp_path, adds_bos=adds_bos, add_bos_token=add_bos_token)
    # transformers ignores `add_bos_token`, though the model was trained with it.
    missing_bos = [texts.BOS_ID] if add_bos_token and not adds_bos else []
    assert_same_ids(abyssal.LLM(tmp_path), oracle_for(tmp_path), missing_bos)


def test_ids_of_a_hub_model(trained, hub_model):
    assert_same_ids(trained, oracle_for(hub_model))


def test_rules_that_the_declared_class_would_drop_are_kept(trained, hub_model):
    import transformers

    as_published = transformers.TokenizersBackend.from_pretrained(hub_model)
    text = "x = [\n    1,\n  22]"
    assert trained.tokenize(text) == as_published(text).input_ids


def test_published_templates_render_as_in_transformers(tmp_path, published_data):
    texts.write_model(tmp_path)
    oracle = oracle_for(tmp_path)
    vendor = published_data / "tokenizer" / "deepseek-v3.1.tokenizer_config.json"
    sources = [path.read_text() for path in sorted((published_data / "templates").iterdir())]
    tool = {
        "type": "function",
        "function": {"name": "météo", "description": "<b>", "parameters": {}},
    }
    for source in [json.loads(vendor.read_text())["chat_template"], *sources]:
        (tmp_path / "chat_template.jinja").write_text(source)
        template = load_chat_template(tmp_path)
        for arguments in ({}, {"thinking": True, "enable_thinking": False}, {"tools": [tool]}):
            for messages in CONVERSATIONS:
                expected = oracle.apply_chat_template(
                    messages,
                    chat_template=source,
                    add_generation_prompt=True,
                    tokenize=False,
                    **arguments,
                )
                assert template.render(messages, arguments=arguments) == expected


def test_a_trained_model_answers_in_q4(trained):
    # Without the second sentence, stopping and going on are nearly tied.
    question = "What is the capital of France? Answer in one sentence."
    reply = trained.chat([user(question)], max_tokens=200)
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"


def test_a_hub_model_needs_no_network_once_cached(trained, hub_model):
    question = "What is the capital of France?"
    result = commands.run("generate", hub_model, "-p", question, "--weights", "q4", "-n", 20)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
