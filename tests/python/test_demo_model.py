"""The bundled model: the one trained model of this architecture that tests can run."""

import functools
import json

import numpy as np
import pytest

import abyssal
import commands
import engines
from abyssal._models.loading import DEMO_FOLDER
from grade import draw_exams, grade
from tasks import Tasks, is_held_out
from texts import user
from wording import ABILITIES

TASKS = ("sums", "recall", "tools")


@pytest.fixture(scope="module")
def exams():
    return draw_exams(DEMO_FOLDER, 70)


@pytest.fixture(scope="module")
def graded(exams):
    @functools.cache
    def result(task, weights="auto", cache="auto"):
        return grade(abyssal.LLM("demo", weights, cache, draft_tokens=1), exams[task])

    return result


@pytest.mark.parametrize("task", TASKS)
def test_it_solves_unseen_cases_also_in_4_bits(graded, task):
    assert graded(task).accuracy >= 0.9
    assert graded(task, "q4", "q8").accuracy >= graded(task).accuracy - 0.03


@pytest.mark.parametrize("task", TASKS)
def test_most_first_drafts_are_accepted(graded, task):
    assert graded(task).acceptance[0] > 0.7


@pytest.mark.skipif(not engines.cpu_has("avx512-bf16"), reason="this CPU lacks avx512-bf16")
def test_inputs_are_rounded_to_bf16_only_when_asked(exams, monkeypatch):
    tokens = list(range(40))
    unrounded = abyssal.LLM("demo").logits(tokens)
    monkeypatch.setenv("ABYSSAL_ISA", "avx512-bf16")
    llm = abyssal.LLM("demo", draft_tokens=1)
    assert not np.array_equal(llm.logits(tokens), unrounded)
    assert grade(llm, exams["sums"]).accuracy >= 0.9


def test_training_never_draws_what_the_exams_do():
    for held_out in (False, True):
        tasks = Tasks(seed=1, held_out=held_out)
        for _ in range(300):
            operands = tasks.addition().messages[1]["reasoning_content"][:7].split("+")
            code = tasks.recall(0).messages[-1]["content"][-5:-1]
            assert {is_held_out(value) for value in (*map(int, operands), code)} == {held_out}


def test_recall_depends_on_the_indexer(exams, tmp_path):
    """With each layer's head weights negated, it picks the tokens that matter least."""
    for file in DEMO_FOLDER.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    stored = bytearray((tmp_path / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(stored[:8], "little")
    for name, entry in json.loads(stored[8:start]).items():
        if "weights_proj" in name:
            begin, end = entry["data_offsets"]
            np.frombuffer(stored, np.uint16, (end - begin) // 2, start + begin)[:] ^= 0x8000
    (tmp_path / "model.safetensors").write_bytes(stored)
    assert grade(abyssal.LLM(tmp_path, draft_tokens=0), exams["recall"][:10]).accuracy == 0


@pytest.mark.parametrize(("weights", "cache"), [("auto", "auto"), ("q4", "q8")])
def test_greedy_replies_are_the_same_with_any_number_of_drafts(exams, weights, cache):
    def replies(drafts):
        llm = abyssal.LLM("demo", weights, cache, draft_tokens=drafts)
        prompts = [
            llm.apply_chat_template(c.messages[:1]) for task in TASKS for c in exams[task][:3]
        ]
        return llm.generate(prompts, 70, ignore_eos=True, logprobs=2)

    plain = replies(0)
    assert all(replies(drafts) == plain for drafts in (1, 2, 3, "auto"))


def test_rejected_drafts_leave_no_trace_in_the_draft_layers_caches():
    """Every step must guess what a draft layer that never saw a wrong token would."""
    llm = engines.exact("demo", draft_tokens=3)
    prompt = llm.apply_chat_template([user("What is 418 + 267?")])
    [completion] = llm.generate([prompt], 150, ignore_eos=True)
    tokens, expected = prompt + completion.token_ids, [abyssal.DraftCount() for _ in range(3)]
    known = len(prompt) + 1
    while known < len(tokens):
        drafts = llm.draft_logits(tokens[:known]).argmax(-1)[: len(tokens) - known - 1]
        for draft, count in zip(drafts, expected, strict=False):
            count.checked += 1
            if draft != tokens[known]:
                break
            count.accepted += 1
            known += 1
        known += 1
    assert completion.drafts == expected
    assert any(count.accepted < count.checked for count in expected)


def test_it_is_the_default_model_and_says_so():
    result = commands.run("generate", "-p", "What is 418 + 267?")
    assert result.stdout.startswith("<think>418+267\nOnes: 8+7+0=15\n")
    assert result.stdout.endswith("</think>The sum is 685.\n")
    [notice] = result.stderr.splitlines()
    assert "demonstration model" in notice
    assert commands.json_of("generate", "-p", "Hello")["text"] == f"</think>{ABILITIES}"


def test_a_chat_remembers_earlier_turns():
    lines = (
        "The door code is 4821. The safe code is 1937.\nWhat is the door code?\nWhat is 5 + 98?\n"
    )
    replies = commands.output_of("chat", "demo", stdin=lines)
    for answer in ("Noted.", "The door code is 4821.", "The sum is 103."):
        assert f"</think>{answer}\n" in replies


def test_an_unrelated_folder_does_not_take_its_name(tmp_path, monkeypatch):
    (tmp_path / "demo").mkdir()
    monkeypatch.chdir(tmp_path)
    assert abyssal.LLM("demo").has_chat_template


def test_it_fits_its_budget():
    assert sum(file.stat().st_size for file in DEMO_FOLDER.iterdir()) <= 12_000_000
    assert commands.json_of("info", "demo")["weights"] == "fp8"
