"""Every bad argument is an `abyssal.Error` that names it."""

import inspect
import os

import numpy as np
import pytest

import abyssal
import engines
import texts
from abyssal._runtime.request import Sampling


def numbered(cases):
    """Huge integers and surrogates can't be printed in the name of a test."""
    return [pytest.param(*case, id=str(index)) for index, case in enumerate(cases)]


@pytest.mark.parametrize(
    "model",
    [None, 7, b"folder", "", "no-such-folder", "./no/such", "a\0b", "\ud800", "x" * 5000],
    ids=lambda model: ascii(model)[:20],
)
def test_a_bad_model(model):
    with pytest.raises(abyssal.Error, match="hub name"):
        abyssal.LLM(model)


def test_a_path_object_is_never_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(abyssal.Error, match="not a file, a folder"):
        abyssal.LLM(type(tmp_path)("models/typo"))


def test_a_message_may_quote_bytes_that_are_not_utf8(tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    with pytest.raises(abyssal.Error, match=r"caf\\xe9"):
        abyssal.LLM(folder)


@pytest.mark.parametrize(
    ("name", "value"),
    numbered(
        [
            ("weights", 4),
            ("weights", "q3"),
            ("cache", None),
            ("device", "\ud800"),
            ("threads", "2"),
            ("threads", 2**31),
            ("threads", 0),
            ("prefill_chunk", 1.5),
            ("max_context", True),
            ("max_sequences", -(2**40)),
            ("draft_tokens", "many"),
            ("draft_tokens", -1),
            ("draft_tokens", 4),
        ]
    ),
)
def test_a_bad_option(folder, name, value):
    with pytest.raises(abyssal.Error, match=name):
        abyssal.LLM(folder, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    numbered(
        [
            ("max_tokens", "8"),
            ("max_tokens", 10**5000),
            ("temperature", "hot"),
            ("temperature", float("nan")),
            ("temperature", 10**400),
            ("top_p", 1e39),
            ("top_k", 0.5),
            ("min_p", [0.1]),
            ("repetition_penalty", 1j),
            ("presence_penalty", float("inf")),
            ("frequency_penalty", True),
            ("seed", -1),
            ("seed", 2**64),
            ("logprobs", True),
            ("ignore_eos", "no"),
            ("stop_token_ids", 5),
            ("stop_token_ids", ["."]),
            ("temprature", 1.0),
        ]
    ),
)
def test_a_bad_sampling_argument(llm, name, value):
    with pytest.raises(abyssal.Error, match=name):
        llm.stream("a", **{name: value})


def test_numpy_scalars_and_the_largest_seed_are_accepted(llm):
    arguments = {"temperature": np.float32(0.5), "top_k": np.int8(5), "seed": np.uint64(2**64 - 1)}
    plain = {name: value.item() for name, value in arguments.items()}
    assert llm.generate("a", np.int64(4), **arguments) == llm.generate("a", 4, **plain)


@pytest.mark.parametrize(
    ("prompts", "cause"),
    numbered(
        [
            (None, "prompts must be"),
            (b"bytes", "prompts must be"),
            ({"a"}, "prompts must be"),
            ([5, 6], r"write \[ids\]"),
            (["a", None], r"prompts\[1\]"),
            ([b"bytes"], r"prompts\[0\]"),
            (["a\udc80"], "U.DC80"),
            ([[5, "6"]], "token id"),
            ([[2**31]], "token id"),
            ([np.array([2**32 + 5])], "token id"),
            ([np.array([5.0])], "token id"),
            ([np.array(5)], r"prompts\[0\]"),
            ([[texts.user("hi")]], "token id"),
        ]
    ),
)
def test_bad_prompts(llm, prompts, cause):
    with pytest.raises(abyssal.Error, match=cause):
        llm.generate(prompts)


@pytest.mark.parametrize("method", ["logits", "detokenize"])
@pytest.mark.parametrize("ids", ["text", 5, [[5, 6]], [-1], [texts.VOCAB_SIZE], [2**63]])
def test_bad_token_ids(llm, method, ids):
    with pytest.raises(abyssal.Error, match="token"):
        getattr(llm, method)(ids)


def test_an_array_in_any_wrong_place(llm):
    array = np.array([[1.5, 2], [3, 4]])
    message = texts.user("hi")
    keywords = [*inspect.signature(llm.chat).parameters, *Sampling.__annotations__]
    calls = [{"messages": [message], name: array} for name in keywords if name != "sampling"]
    calls += [{"messages": [message | {key: array}]} for key in ("role", "content", "tool_calls")]
    calls += [{"messages": [message], "stop": [array]}, {"messages": [message], "tools": [array]}]
    for arguments in calls:
        engines.refusal(llm.chat, **arguments)
    for name in inspect.signature(abyssal.LLM).parameters:
        engines.refusal(abyssal.LLM, **{name: array})


@pytest.mark.parametrize("ask", [abyssal.LLM.generate, lambda llm, t: llm.chat([texts.user(t)])])
def test_a_huge_prompt_is_refused_from_its_start(llm, ask):
    assert "at least 1024 tokens" in engines.refusal(ask, llm, "ab c" * 1_000_000)


def test_chat_without_a_template(tmp_path):
    llm = abyssal.LLM(texts.write_model(tmp_path, chat_template=None))
    with pytest.raises(abyssal.Error, match="no chat template"):
        llm.chat([texts.user("hi")])
