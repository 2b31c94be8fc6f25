"""The bindings that a server steps an engine with. The scheduler itself is tested in C++."""

import gc
import weakref

import pytest

import engines
from abyssal import _core
from checkpoints import random_tokens

VOCABULARY = 96
MASK_BYTES = VOCABULARY // 8


@pytest.fixture
def engine(checkpoint):
    options = _core.Options()
    options.threads, options.max_context, options.prefix_cache = 1, 512, True
    return _core.Engine.load(checkpoint("deepseek-v3"), options)


def request_for(prompt, constraint=None):
    request = _core.Request()
    request.prompt, request.max_tokens, request.ignore_eos = prompt, 4, True
    if constraint:
        request.constrain(constraint)
    return request


def run(engine, *requests):
    """The events of each request."""
    ids, events = [engine.submit(request) for request in requests], []
    while not engine.idle:
        engine.step_into(events)
    return [[event for event in events if event.request == own] for own in ids]


def only(token):
    return (1 << token).to_bytes(MASK_BYTES, "little")


def test_the_first_event_reports_on_the_prompt(engine):
    request = request_for(random_tokens(150))
    cold, warm = run(engine, request, request)
    assert [event.cached_tokens for event in cold + warm] == [0, 0, 0, 0, 128, 0, 0, 0]
    assert engine.info.prefix_cache
    occupancy = engine.occupancy
    assert (occupancy.pages, occupancy.used_pages, occupancy.cached_pages) == (8, 0, 2)

    request.prompt_logprobs = 0
    [[first, second, *_]] = run(engine, request)
    assert [score.chosen.token for score in first.prompt_logprobs] == request.prompt[1:]
    assert second.prompt_logprobs == []


def test_a_bias_is_checked_and_applied(engine):
    request = request_for([5, 6])
    request.sampling.logit_bias = [(VOCABULARY, 1.0)]
    assert "vocabulary" in engines.refusal(engine.check, request)
    request.sampling.logit_bias = [(70, 1000.0)]
    assert [event.token for event in run(engine, request)[0]] == [70] * 4


def test_a_constraint_is_given_the_last_token_and_dropped_at_the_end(engine):
    def count_up(last):
        return only(30 if last is None else last + 1)

    [events] = run(engine, request_for([5, 6], count_up))
    assert [event.token for event in events] == [30, 31, 32, 33]
    alive = weakref.ref(count_up)
    del count_up
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (bytes(MASK_BYTES), "the constraint allows no token"),
        (b"\xff" * (MASK_BYTES + 4), "a constraint must return 12 bytes"),
        (None, "a constraint must return 12 bytes"),
        (ValueError("no parse at \ud800"), "no parse at \\ud800"),
        (ValueError(), "ValueError"),
    ],
)
def test_a_bad_constraint_fails_only_its_request(engine, outcome, message):
    def constraint(_):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    [failure], sound = run(engine, request_for([5, 6], constraint), request_for([5, 6]))
    assert (failure.finish_reason, failure.token) == (_core.FinishReason.ERROR, None)
    assert failure.error == message
    assert [event.token for event in sound] == [
        event.token for event in run(engine, request_for([5, 6]))[0]
    ]
