"""Replays what real agents sent, in each format. The tests in with_agents record it."""

import pytest
from anthropic.types import RawMessageStreamEvent
from pydantic import TypeAdapter

import agent_loops
import scripted
from responses_api import respond
from servers import RESPONSES

MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module", params=scripted.FORMATS)
def stage(request, tmp_path_factory):
    data = request.getfixturevalue("published_data") if request.param == "glm" else None
    with scripted.staging(tmp_path_factory.mktemp("stage"), request.param, data=data) as running:
        yield running


def test_each_agent_finishes_its_loop_and_each_turn_reuses_the_one_before(stage, subtests):
    """They share a test so that, in a parallel run, they share a server."""
    for loop, replies in agent_loops.LOOPS.items():
        with subtests.test(loop):
            stage.script(replies)
            calls = replay(stage.server, agent_loops.recorded(loop))
            assert calls == [
                [] if isinstance(each, str) else [each[0][0]] for each in replies.values()
            ]
            agent_loops.check_turns(stage, loop)


def replay(server, requests):
    """The names of the tools that each reply calls."""
    calls, latest = [], {}
    for request in requests:
        body = request["body"]
        if request["path"] == RESPONSES:
            if "previous_response_id" in body:
                body["previous_response_id"] = latest["id"]
            latest = respond(server, **body)
            assert latest["status"] == "completed"
            calls.append([name_of(item) for item in latest["output"] if "call_id" in item])
        else:
            del body["stream"]
            events = [
                each for each in server.events(request["path"], **body) if each["type"] != "ping"
            ]
            blocks = [
                getattr(MESSAGE_EVENT.validate_python(e), "content_block", None) for e in events
            ]
            calls.append([block.name for block in blocks if block and block.type == "tool_use"])
    return calls


def name_of(call):
    return ".".join(filter(None, [call.get("namespace"), call.get("name", "tool_search")]))
