"""How `LLM` behaves with text, streams and threads."""

import itertools
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import abyssal
import texts
from abyssal._chat.constraint import Constraint
from texts import BOS_ID, assistant, user

PROMPTS = ["the thin thing", "深度", "a", "12 34"]
ENDLESS = {"max_tokens": None, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(folder):
    return abyssal.LLM(folder, weights="f32", cache="f32", threads=1)


def solo(llm, prompt, max_tokens=24, **keywords):
    return llm.generate([prompt], max_tokens, ignore_eos=True, **keywords)[0]


def test_text_and_ids_give_the_same_completion(llm):
    ids = llm.tokenize("the thing")
    completion = solo(llm, "the thing")
    assert completion == solo(llm, ids) == solo(llm, np.array(ids, np.uint16))
    assert completion.prompt_token_ids == ids
    assert (len(completion.token_ids), completion.finish_reason) == (24, "length")
    assert completion.text == llm.detokenize(completion.token_ids)


def test_forms_of_prompts(llm):
    assert llm.generate("abc", 3) == llm.generate(["abc"], 3)
    assert llm.generate(np.array([[5, 6], [7, 8]]), 3) == llm.generate(((5, 6), range(7, 9)), 3)
    assert llm.generate([]) == []


def test_the_stop_token_is_in_the_ids_but_not_in_the_text(llm):
    ids = solo(llm, "a").token_ids
    end = next(i for i in range(3, len(ids)) if ids[i] not in ids[:i] and llm.detokenize([ids[i]]))
    stopped = solo(llm, "a", stop_token_ids=[ids[end]])
    assert (stopped.token_ids, stopped.finish_reason) == (ids[: end + 1], "stop")
    assert stopped.text == llm.detokenize(ids[:end])


def test_the_tokenizers_eos_stops_too(llm, tmp_path):
    rules = texts.write_tokenizer(tmp_path)
    prompt = llm.tokenize("a")
    ids = solo(llm, prompt).token_ids
    eos = next(token for token in ids if rules.id_to_token(token))
    texts.write_model(tmp_path, eos_token=rules.id_to_token(eos))
    other = abyssal.LLM(tmp_path, weights="f32", cache="f32", threads=1)
    assert other.generate([prompt])[0].token_ids == ids[: ids.index(eos) + 1]
    assert solo(other, prompt).token_ids == ids


def test_without_a_limit_the_context_fills(folder):
    llm = abyssal.LLM(folder, max_context=128)
    completion = llm.chat([user("hi")], ignore_eos=True)
    assert completion.finish_reason == "length"
    assert len(completion.prompt_token_ids + completion.token_ids) == llm.max_context == 128


def test_chat_samples_as_the_checkpoint_says_and_generate_is_greedy(llm, tmp_path):
    texts.write_model(tmp_path)
    defaults = {"do_sample": True, "temperature": 3.0, "top_k": 40}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults))
    hot = abyssal.LLM(tmp_path, weights="f32", cache="f32", threads=1)
    prompt = llm.apply_chat_template([user("hi")])
    sampled = solo(llm, prompt, temperature=3.0, top_k=40, seed=1)
    assert hot.chat([user("hi")], 24, ignore_eos=True, seed=1) == sampled
    assert solo(hot, prompt, seed=1) == solo(llm, prompt) != sampled


@pytest.mark.parametrize("is_open", [False, True])
def test_a_chat_prompt_has_one_bos(llm, is_open):
    messages = [user("hi"), assistant("Well")]
    prompt = llm.chat(messages, 1, continue_final_message=is_open).prompt_token_ids
    assert (prompt[0], prompt.count(BOS_ID)) == (BOS_ID, 1)


def test_logprobs_come_with_each_token(llm):
    completion = solo(llm, "a", logprobs=2)
    assert [entry.token_id for entry in completion.logprobs] == completion.token_ids
    for entry in completion.logprobs:
        assert entry.best[0] == (entry.token_id, entry.logprob)
        assert len(entry.best) == 2


def test_logits_outlive_their_model(folder):
    logits = abyssal.LLM(folder).logits([5, 6, 7])
    assert (logits.shape, logits.dtype) == ((3, texts.VOCAB_SIZE), np.float32)
    assert not logits.flags.owndata
    np.testing.assert_array_equal(logits, abyssal.LLM(folder).logits(np.arange(5, 8)))


def test_a_model_without_a_tokenizer_takes_ids(checkpoint):
    llm = abyssal.LLM(checkpoint("llama"))
    assert not llm.has_tokenizer
    assert not llm.has_chat_template
    completion = solo(llm, [5, 6])
    assert (len(completion.token_ids), completion.text) == (24, "")
    for needs_text in (lambda: llm.generate(["a"]), lambda: llm.chat([user("a")])):
        with pytest.raises(abyssal.Error, match="only token ids"):
            needs_text()


def test_a_file_in_the_folder_names_the_model(folder):
    assert abyssal.LLM(folder / "config.json").has_chat_template


def test_a_stream_joins_to_the_completion(llm):
    stream = llm.stream("a", 24, ignore_eos=True)
    pieces = list(stream)
    assert len(pieces) == 24
    assert stream.completion == solo(llm, "a")
    assert "".join(pieces) == stream.completion.text
    assert list(stream) == []


def test_streams_interleave_with_each_other_and_with_other_calls(llm):
    streams = [llm.stream(prompt, 24, ignore_eos=True) for prompt in PROMPTS]
    for _ in zip(*streams, strict=True):
        llm.logits([5, 6])
        solo(llm, "b", 2)
    for stream, prompt in zip(streams, PROMPTS, strict=True):
        assert stream.completion == solo(llm, prompt)


def test_threads_share_a_model(llm):
    prompts = PROMPTS * 6
    with ThreadPoolExecutor(6) as pool:
        completions = list(pool.map(lambda prompt: solo(llm, prompt), prompts))
    assert completions == [solo(llm, prompt) for prompt in PROMPTS] * 6


def is_idle(llm):
    llm.logits([5])  # Cancellations wait for the engine's next use.
    return llm._engine._engine.idle


@pytest.mark.parametrize("reads", [0, 3])
def test_dropping_a_stream_cancels_its_request(llm, reads):
    stream = llm.stream("a", **ENDLESS)
    for _ in range(reads):
        next(stream)
    assert not is_idle(llm)
    del stream
    assert is_idle(llm)


def test_closing_a_stream_cancels_its_request(llm):
    with llm.stream("a", **ENDLESS) as stream:
        next(stream)
    assert is_idle(llm)
    assert list(stream) == []
    assert stream.completion.finish_reason is None


def test_one_bad_prompt_leaves_nothing_running(llm):
    with pytest.raises(abyssal.Error):
        llm.generate([[5], [texts.VOCAB_SIZE]], **ENDLESS)
    assert is_idle(llm)


def test_unread_streams_hold_up_nobody_and_lose_nothing(folder):
    llm = abyssal.LLM(folder, weights="f32", cache="f32", threads=1, max_sequences=2)
    streams = [llm.stream(prompt, 400, ignore_eos=True) for prompt in PROMPTS[:2]]
    solo(llm, "b", 2)
    assert llm._engine._engine.occupancy.running == 1  # One is paused, and neither has ended.
    for stream, prompt in zip(streams, PROMPTS, strict=False):
        assert "".join(stream) == solo(llm, prompt, 400).text


def test_ctrl_c_between_any_two_calls_harms_nothing_else(llm):
    """Python raises it when a function starts, or when a call into C returns."""
    expected = solo(llm, "the", 200)
    bystander = llm.stream("the", 200, ignore_eos=True)
    for chosen in itertools.count():
        instants = itertools.count()

        def interrupt(frame, event, _, chosen=chosen, instants=instants):
            is_ours = frame.f_code.co_filename.endswith(
                ("engine.py", "lock.py", "delivery.py", "stream.py")
            )
            if is_ours and event in ("call", "c_return") and next(instants) == chosen:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            solo(llm, "a", 2)
            break
        except KeyboardInterrupt:
            with ThreadPoolExecutor(1) as other:
                other.submit(solo, llm, "a", 1).result(timeout=60)
        finally:
            sys.setprofile(None)
    assert chosen > 30
    assert "".join(bystander) == expected.text
    assert is_idle(llm)


def test_ctrl_c_inside_a_constraint_is_still_ctrl_c(llm, monkeypatch):
    def interrupted(self, latest, usual=Constraint.__call__):
        signal.raise_signal(signal.SIGINT)
        return usual(self, latest)

    monkeypatch.setattr(Constraint, "__call__", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.chat([user("hi")], 5, json_schema={"type": "array"})
    finally:
        signal.signal(signal.SIGINT, handler)
    assert is_idle(llm)


def test_ctrl_c_cancels_a_call_and_leaves_the_model_usable(llm):
    expected = solo(llm, "a")
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS * 16, **ENDLESS)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    assert is_idle(llm)
    assert solo(llm, "a") == expected
