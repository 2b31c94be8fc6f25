"""/v1/completions as evaluation harnesses use it, and the routes for tokens."""

import numpy as np
import pytest

import abyssal
import servers
from servers import CHAT, COMPLETIONS
from texts import BOS, EOS, USER, user

TEXT = "The lab code is 4071. 深 The lab code is"


@pytest.fixture(scope="module")
def demo():
    return abyssal.LLM(threads=1)


def test_prompt_logprobs_are_those_of_the_logits(server, demo):
    prompts = [demo.tokenize(TEXT * 8), demo.tokenize("A bird")]
    with server.openai() as client:
        for _ in range(2):  # The second time, the prompts are in the cache.
            reply = client.completions.create(
                model="m", prompt=prompts, echo=True, logprobs=2, max_tokens=1
            )
            for tokens, choice in zip(prompts, reply.choices, strict=True):
                logits = demo.logits(tokens).astype(np.float64)
                table = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
                first, *scores, new = choice.logprobs.token_logprobs
                assert first is None
                np.testing.assert_allclose(scores, table[range(len(scores)), tokens[1:]], atol=1e-3)
                best = [max(step.values()) for step in choice.logprobs.top_logprobs[1:]]
                np.testing.assert_allclose(best, table.max(axis=1), atol=1e-3)
                assert new == best[-1]


def test_a_prompt_can_be_scored_alone(server):
    reply = server.answer(COMPLETIONS, prompt=TEXT, echo=True, logprobs=0, max_tokens=0)
    [choice] = reply["choices"]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == (TEXT, 0)
    logprobs = choice["logprobs"]
    assert len(logprobs["tokens"]) == reply["usage"]["prompt_tokens"]
    assert "bytes:\\xe6" in logprobs["tokens"]
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[1:]:
        assert token.startswith("bytes:") or TEXT[offset:].startswith(token)


@pytest.mark.parametrize("start", ["", BOS])
def test_offsets_count_the_special_tokens_of_an_echo(server, start):
    prompt = f"{start}{USER}ab{EOS}{BOS} cd"
    reply = server.answer(COMPLETIONS, prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    logprobs = reply["choices"][0]["logprobs"]
    offsets = logprobs["text_offset"]
    spans = [prompt[a:b] for a, b in zip(offsets, [*offsets[1:], None], strict=True)]
    assert logprobs["tokens"][0] == BOS
    assert spans == [start, *logprobs["tokens"][1:]]


@pytest.mark.parametrize("fields", [{}, {"echo": True, "logprobs": 1}, {"stop": ["+0=15\nT"]}])
def test_streamed_equals_plain(server, fields):
    prompts = [f"<｜User｜>{sum_}<｜Assistant｜><think>" for sum_ in ("418+267", "1+2")]
    body = {"prompt": prompts, "n": 2, "temperature": 0} | fields
    plain = server.answer(COMPLETIONS, **body)["choices"]
    chunks = [event["choices"][0] for event in server.events(COMPLETIONS, **body)]
    assert len(plain) == 4
    for choice in plain:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        assert [chunk["finish_reason"] for chunk in own] == [None] * (len(own) - 1) + ["stop"]
        for name in ("tokens", "text_offset") if choice["logprobs"] else ():
            assert [x for chunk in own for x in chunk["logprobs"][name]] == choice["logprobs"][name]
    assert plain[0]["text"].endswith("8+7" if "stop" in fields else "685.")


def test_prompts_around_the_limit(server):
    reply = server.answer(COMPLETIONS, prompt=[7] * 4095, ignore_eos=True)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] == 4096
    for prompt in ([7] * 4096, [7] * 4097, "7" * 4096, "7 " * 4_000_000):
        response = server.post(COMPLETIONS, prompt=prompt)
        assert "prompt is too long" in servers.error_message(response)
        assert response.json()["error"]["code"] == "context_length_exceeded"


def test_tokenize_and_back(server, demo):
    tokens = server.answer("/tokenize", prompt=TEXT)["tokens"]
    assert tokens == demo.tokenize(TEXT)
    assert server.answer("/detokenize", tokens=tokens)["prompt"] == TEXT
    chat = server.answer("/tokenize", messages=[user("Hi")])
    assert chat["tokens"] == demo.apply_chat_template([user("Hi")])
    assert chat["tokens"].count(0) == 1


def test_a_model_without_a_tokenizer_serves_token_ids(checkpoint):
    folder = checkpoint("deepseek-v3")
    [expected] = abyssal.LLM(folder, threads=1).generate([[5, 6, 7]], 6, ignore_eos=True)
    with servers.serving(folder) as server:
        body = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        events = server.events(COMPLETIONS, prompt=[5, 6, 7], **body)
        assert [event["choices"][0]["token_ids"][0] for event in events] == expected.token_ids
        assert events[0]["model"] == folder.name
        refusal = server.refusal(CHAT, messages=[user("Hi")])
        assert refusal.startswith(f"{folder.name} has no tokenizer")
