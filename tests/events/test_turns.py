"""Where the state machine puts turns, and which changes it reports."""

import pytest

import harness_replay as hr
from harness_replay.events import turns
from tests.events.journal import (
    Machine,
    asks,
    at,
    closes,
    opens,
    result,
    retracts,
    runs,
    started,
    step,
)

HELLO = hr.Message.assistant("Hello")
NO_TURN = at(None)


def queued(turn_id, **fields):
    return hr.TurnQueued(message=hr.Message.user(turn_id), **at(turn_id), **fields)


def order(machine):
    assert [node.turn for node in machine.roots] == machine.turns
    return [(turn.id, turn.status) for turn in machine.turns]


def test_a_start_reports_the_turn_and_then_its_prompt():
    machine, start = Machine(), started(by="ada", retry_of="old")
    changes = machine.feed(start)
    node, prompt = machine.node("t"), start.message
    added = turns.MessageAdded(node, prompt, [(prompt.blocks[0], None)])
    assert changes == [(node,), added]
    assert (node.started, node.first_seq, node.queued) == (start, 1, None)
    assert node.turn == hr.TranscriptTurn("t", "main", retry_of="old", events=[start], by="ada")
    assert machine.added_by(start) == [added]
    assert machine.shows(start.event_id)


def test_only_a_new_delivery_changes_anything():
    first, second = hr.Delivery(started(), 1), hr.Delivery(step(HELLO), 5)
    machine = turns.TurnMachine([first, second])
    assert machine.apply(first) == machine.apply(second) == []
    assert machine.apply(hr.Delivery(step(HELLO), None)) == []
    assert (machine.last_seq, machine.turns[0].events) == (5, [first.event, second.event])


def test_an_end_keeps_its_output_or_its_error():
    machine = Machine(started("a"), hr.TurnDone(**at("a"), output=7), started("b"))
    assert machine.feed(hr.TurnFailed(**at("b"), error="Oops")) == [(machine.node("b"),)]
    assert [(turn.output, turn.error) for turn in machine.turns] == [(7, None), (None, "Oops")]
    assert machine.open.idle


def test_a_reader_that_begins_mid_turn_gets_a_running_turn():
    machine = Machine(hr.SessionStarted())
    first, _ = machine.feed(step(HELLO))
    node = machine.node("t")
    assert first == (node,)
    assert (node.turn.status, node.started, node.first_seq) == ("running", None, 2)
    assert (machine.open.turns["t"].loop_id, node.keys_of) == ("main", "t")


def test_steps_outside_turns_stay_together_until_something_comes_between():
    machine = Machine(step(HELLO, **NO_TURN), queued("q"), step(HELLO, **NO_TURN))
    machine.feed(step(HELLO, **at(None, "other")), step(HELLO, **NO_TURN))
    machine.feed(started(), step(HELLO, **NO_TURN), started(None), step(HELLO, **NO_TURN))
    assert [(t.id, t.loop_id, t.status, len(t.events)) for t in machine.turns] == [
        (None, "main", "done", 2),
        (None, "other", "done", 1),
        (None, "main", "done", 1),
        ("t", "main", "running", 1),
        (None, "main", "done", 1),
        (None, "main", "running", 2),
        ("q", "main", "queued", 1),
    ]
    assert list(machine.open.turns) == ["t"]


def test_queued_turns_come_last_until_they_start_or_are_withdrawn():
    machine = Machine(queued("a"), queued("b"), event := queued("c", by="ada", retry_of="old"))
    node = machine.node("c")
    assert (node.queued, node.first_seq, node.keys_of) == (event, 3, "c")
    assert node.turn == hr.TranscriptTurn(
        "c", "main", "queued", retry_of="old", events=[event], by="ada"
    )
    machine.feed(started("x"), hr.TurnInterrupted(**at("b")), queued("c"), step(**at("c")))
    assert order(machine) == [
        ("x", "running"),
        ("b", "interrupted"),
        ("a", "queued"),
        ("c", "queued"),
    ]
    assert machine.node("b").turn.messages == [hr.Message.user("b")]
    machine.feed(start := started("c"), started("a"), started("y"))
    assert [turn_id for turn_id, _ in order(machine)] == ["x", "b", "c", "a", "y"]
    assert (node.turn.events, node.first_seq) == ([start], 8)


def test_a_turn_that_is_queued_after_its_start_keeps_its_place():
    machine = Machine(started("a"), started("b"), queued("q"), queued("a"))
    machine.feed(started("a"), started("c"))
    assert [turn_id for turn_id, _ in order(machine)] == ["a", "b", "c", "q"]


def test_retries_share_the_keys_of_the_first_attempt():
    machine = Machine(started("a"), started("b", retry_of="a"), started("c", retry_of="b"))
    machine.feed(started("d", retry_of="unseen"), started("e", retry_of="b", keys_of="named"))
    machine.feed(hr.TurnResumed(**at("f"), keys_of="earlier"))
    owners = ["a", "a", "a", "unseen", "named", "earlier"]
    assert [node.keys_of for node in machine.roots] == owners
    assert [turn.keys_of for turn in machine.open.turns.values()] == owners


@pytest.mark.parametrize("kind", [hr.TurnStarted, hr.TurnResumed])
def test_a_sub_agent_goes_under_its_parent(kind):
    machine = Machine(started(), kind(**at("child", "sub"), parent_turn_id="t"))
    parent, child = machine.node("t"), machine.node("child")
    assert (machine.roots, parent.children, child.root) == ([parent], [child], parent)
    assert machine.open.turns["child"].parent_id == "t"
    assert child.turn.parent_turn_id == ("t" if kind is hr.TurnStarted else None)


def test_a_retry_takes_over_a_sub_agent_but_no_turn_becomes_its_own_ancestor():
    machine = Machine(started(), started("child", "sub", parent_turn_id="t"), started("retry"))
    machine.feed(hr.TurnResumed(**at("child", "sub"), parent_turn_id="retry"))
    machine.feed(hr.TurnResumed(**at("child", "sub"), parent_turn_id="unseen"))
    machine.feed(hr.TurnResumed(**at("retry"), parent_turn_id="child"))
    retry = machine.node("retry")
    assert (machine.node("child").parent, retry.parent) == (retry, None)


def test_a_loop_with_a_parent_marks_sub_agents_while_that_parent_runs():
    loop = hr.LoopStarted(loop_id="sub", parent_loop_id="main")
    machine = Machine(loop, hr.LoopStarted(), hr.LoopStarted(loop_id="main"))
    machine.feed(started("early", "sub"), started(None, None), started(), started("child", "sub"))
    machine.feed(hr.TurnDone(**at()), started("late", "sub"))
    assert list(machine.loops) == ["sub", "main"]
    assert machine.loops["sub"] == loop
    assert [node.turn.id for node in machine.roots] == ["early", None, "t", "late"]
    assert machine.node("child").parent is machine.node("t")


@pytest.mark.parametrize(
    ("end", "replaced"), [(step(HELLO, step_id="s"), True), (hr.TurnPaused(**at()), False)]
)
def test_tokens_are_reported_once_and_their_draft_ends(end, replaced):
    def token(text, offset=0, **fields):
        return hr.TokenDelta(text=text, offset=offset, step_id="s", **at(), **fields)

    machine = Machine(started(), token("Hel"), token("Hm", channel="thinking"))
    node = machine.node("t")
    [(where, delta)] = machine.feed(token("Hello"))
    assert (where, delta.text, delta.offset) == (node, "lo", 3)
    assert machine.feed(token("Hel")) == []
    machine.feed(runs(), step(HELLO, step_id="another"))
    assert (node.turn.draft, node.turn.thinking_draft) == ("Hello", "Hm")
    assert machine.feed(end)[:2] == [
        (node, ("main", "t", "s", channel), replaced) for channel in ("text", "thinking")
    ]
    assert node.turn.draft == ""


def test_a_call_is_reported_with_its_blocks_its_gate_and_its_result():
    machine = Machine(started())
    node = machine.node("t")
    [(_, _, [(_, call)])] = machine.feed(step(asks("a")))
    assert call.call == hr.ToolCall("c", "a", {"n": 1})
    opened, answer, told = opens(), closes(turn_id=None), result()
    assert machine.feed(opened) == [
        (node, call, "gate opened", "waiting"),
        (node, opened.gate, call, None),
    ]
    assert machine.feed(answer) == [
        (node, call, "gate approved", "approved"),
        (node, opened.gate, call, answer),
    ]
    assert (machine.answers, machine.gated_calls) == ({"g": answer}, {"g": call})
    assert machine.feed(runs()) == [(node, call, "started", "running")]
    assert machine.call_with_key(node, "k") is call
    assert machine.feed(step(told)) == [
        (node, told, [(told.blocks[0], call)]),
        (node, call, "result", "done"),
    ]


def test_a_gate_needs_no_turn_no_call_and_no_seq():
    machine = Machine(step(asks("a"), **NO_TURN))
    opened, answer = opens(turn_id=None), closes(turn_id=None)
    assert machine.apply(hr.Delivery(opened, None)) == [(None, opened.gate, None, None)]
    assert machine.apply(hr.Delivery(answer, None)) == [(None, opened.gate, None, answer)]
    assert machine.feed(closes(gate_id="unseen", turn_id=None)) == []
    machine.feed(started())
    question = opens(call_id=None)
    assert machine.feed(question) == [(machine.node("t"), question.gate, None, None)]
    assert machine.states == ["requested"]


def test_a_retraction_is_reported_once_for_each_event_that_still_counts():
    machine = Machine(start := started(), first := step(HELLO), second := step(HELLO))
    node = machine.node("t")
    assert machine.feed(retracts(first, first, step())) == [(node, first)]
    assert machine.feed(retracts(first)) == []
    assert (machine.shows(first.event_id), machine.added_by(first)) == (False, [])
    assert node.turn.events == [start, second]
