import pytest

import harness_replay as hr
from harness_replay import Message

T = {"loop_id": "main", "turn_id": "t"}


def fold(*events):
    seqs = iter(range(1, len(events) + 1))
    return hr.Transcript(
        hr.Delivery(e, None if isinstance(e, hr.EphemeralEvent) else next(seqs)) for e in events
    )


def started(text="hi", **place):
    return hr.TurnStarted(message=Message.user(text), **{**T, **place})


def step(*messages, **fields):
    return hr.StepDone(messages=list(messages), **{**T, **fields})


def calls(*ids):
    return Message("assistant", [hr.ToolCallBlock(id_, "refund", {"order": 7}) for id_ in ids])


def opened(call_id="c"):
    gate = hr.Gate(id="g", key="k", session_id="s", tool_call_id=call_id, **T)
    return hr.GateOpened(gate=gate, **T)


def tool(outcome=None):
    start = hr.ToolStarted(key="k", name="refund", tool_call_id="c", **T)
    end = [hr.ToolFinished(key="k", tool_call_id="c", outcome=outcome, **T)] if outcome else []
    return [start, *end]


@pytest.mark.parametrize(
    ("last", "status"),
    [
        (hr.TurnResumed, "running"),
        (hr.TurnPaused, "paused"),
        (hr.TurnDone, "done"),
        (hr.TurnFailed, "failed"),
        (hr.TurnInterrupted, "interrupted"),
    ],
)
def test_a_turn_has_the_status_of_its_last_event(last, status):
    (turn,) = fold(started(), step(Message.assistant("yes")), last(**T)).turns
    assert (turn.id, turn.loop_id, turn.status) == ("t", "main", status)
    assert [message.text for message in turn.messages] == ["hi", "yes"]


def test_a_delivery_counts_once():
    deliveries = [hr.Delivery(started(), 2), hr.Delivery(step(Message.assistant("a")), 5)]
    transcript = hr.Transcript(deliveries * 2)
    assert len(transcript.messages()) == 2
    assert transcript.last_seq == 5


def test_a_draft_takes_each_character_once_and_ends_with_its_step():
    def token(text, offset):
        return hr.TokenDelta(text=text, offset=offset, step_id="s", **T)

    events = [started(), token("ab", 0), token("abcd", 0), token("cd", 2), token("zz", 9)]
    assert fold(*events).turns[0].draft == "abcd"
    assert fold(*events, step(step_id="other")).turns[0].draft == "abcd"
    assert fold(*events, step(step_id="s")).turns[0].draft == ""
    assert fold(*events, hr.TurnPaused(**T)).turns[0].draft == ""


def test_gates_open_and_close():
    assert list(fold(started(), opened()).open_gates) == ["g"]
    assert not fold(started(), opened(), hr.GateResolved(gate_id="g", **T)).open_gates


def test_each_loop_has_its_own_history():
    sub = {"loop_id": "sub", "turn_id": "u"}
    transcript = fold(started(), started("dig", **sub), step(Message.assistant("dug"), **sub))
    assert [message.text for message in transcript.messages("main")] == ["hi"]
    assert [message.text for message in transcript.messages("sub")] == ["dig", "dug"]


def test_a_retraction_takes_messages_and_their_calls_out():
    wrong = step(calls("c"))
    transcript = fold(started(), wrong, hr.MessagesRetracted(event_ids=[wrong.event_id, "other"]))
    assert transcript.messages() == [Message.user("hi")]
    assert transcript.turns[0].tool_calls == []


@pytest.mark.parametrize(
    ("events", "says"),
    [
        ([], "never started"),
        (tool(), "unknown"),
        (tool("unknown"), "unknown"),
        (tool("failed"), "failed"),
        ([opened()], "waiting"),
        ([*tool("done"), opened()], "waiting"),
        ([opened(), hr.GateResolved(gate_id="g", action="deny", **T)], "not approved"),
        ([opened(), hr.GateResolved(gate_id="g", action="approve", **T), *tool()], "unknown"),
    ],
)
def test_a_call_without_a_result_never_reads_as_success(events, says):
    _, _, stand_in = fold(started(), step(calls("c")), *events).messages()
    (result,) = stand_in.blocks
    assert (result.tool_call_id, result.is_error) == ("c", True)
    assert says in result.text


def test_results_follow_their_calls_and_orphans_go():
    first, second = Message.tool_result("a", "1"), Message.tool_result("b", "2")
    aside, orphan = Message.assistant("meanwhile"), Message.tool_result("nobody", "3")
    transcript = fold(started(), step(calls("a", "b")), step(aside, second, orphan, first))
    assert transcript.messages()[1:] == [calls("a", "b"), first, second, aside]
    assert [call.status for call in transcript.turns[0].tool_calls] == ["done", "done"]


def test_a_call_id_can_come_back_in_a_later_turn():
    done = Message.tool_result("c", "second")
    transcript = fold(
        started(), step(calls("c")), started(turn_id="u"), step(calls("c"), done, turn_id="u")
    )
    messages = transcript.messages()
    assert messages[2].blocks[0].is_error
    assert messages[5] == done


def test_a_retry_does_not_repeat_its_prompt():
    transcript = fold(started(), hr.TurnFailed(**T), started(turn_id="u", retry_of="t"))
    assert transcript.messages() == [Message.user("hi")]
