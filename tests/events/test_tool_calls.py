"""What becomes of a tool call, and which call an event means where ids repeat."""

import pytest

import harness_replay as hr
from harness_replay.events import tool_calls
from tests.events.journal import (
    Machine,
    asks,
    at,
    closes,
    ends,
    opens,
    result,
    retracts,
    runs,
    started,
    step,
)

DONE, PAUSED = hr.TurnDone(**at()), hr.TurnPaused(**at())
QUESTION = opens(actions=("answer", "deny"))


def asked(*names):
    return Machine(started(), step(asks(*names)))


@pytest.mark.parametrize(
    ("events", "state", "status"),
    [
        ([PAUSED], "requested", "requested"),
        ([DONE], "never_started", "requested"),
        ([opens(), DONE], "interrupted", "requested"),
        ([opens(), closes(), DONE], "never_started", "requested"),
        ([opens(), closes("deny")], "denied", "requested"),
        ([opens(), closes("deny"), step(result())], "denied", "failed"),
        ([opens(), step(result())], "waiting", "requested"),
        ([opens(), closes(None, reason="expired")], "expired", "requested"),
        ([opens(), closes(None, reason="abandoned")], "interrupted", "requested"),
        ([opens(), closes("tool-output")], "done", "done"),
        ([opens(), closes("tool-error")], "failed", "failed"),
        ([opens(), closes("other"), step(result())], "denied", "failed"),
        ([QUESTION, closes("answer"), step(result())], "done", "done"),
        ([QUESTION, closes("deny"), step(result())], "denied", "failed"),
        ([runs(), DONE], "unknown", "unknown"),
        ([runs(), ends(outcome="unknown", put_off=True)], "running", "running"),
        ([runs(), ends(outcome="failed"), step(result())], "failed", "failed"),
        ([runs(), ends(), step(result(is_error=True))], "failed", "failed"),
        ([runs(), ends("another key")], "running", "running"),
    ],
)
def test_what_becomes_of_a_call(events, state, status):
    machine = asked("a")
    machine.feed(*events)
    assert [(call.state, call.status) for call in machine.calls] == [(state, status)]


def test_the_end_of_a_retry_closes_a_call_of_the_first_attempt():
    machine = asked("a")
    machine.feed(hr.TurnFailed(**at()), started("retry", retry_of="t"), runs(turn_id="retry"))
    node = machine.node("retry")
    changed, _ = machine.feed(hr.TurnDone(**at("retry")))
    assert changed == (node, machine.call_with_key(node, "k"), "turn ended", "unknown")
    assert [len(turn.tool_calls) for turn in machine.turns] == [1, 0]


@pytest.mark.parametrize(
    ("answers", "states", "counts"),
    [
        (["approve", "approve"], ["waiting", "approved"], 1),
        (["approve", "deny"], ["waiting", "denied"], 1),
        (["deny", "approve"], ["denied", "denied"], 0),
        (["deny", "deny"], ["denied", "denied"], 0),
    ],
)
def test_of_two_gates_the_first_refusal_counts_or_the_last_approval(answers, states, counts):
    machine = asked("a")
    machine.feed(opens("0"), opens("1"))
    for number, (action, state) in enumerate(zip(answers, states, strict=True)):
        machine.feed(closes(action, str(number)))
        assert machine.states == [state]
    (call,) = machine.calls
    assert call.gate.id == call.answer.gate_id == str(counts)


def test_a_tool_with_no_message_is_a_call_of_its_own_and_runs_again_under_its_key():
    machine = Machine(started(), runs(call_id=None), ends(outcome="failed"), runs(call_id=None))
    assert machine.calls == [hr.ToolCall("k", "a", status="running", key="k")]


def test_a_call_that_only_a_gate_names_is_listed_when_it_starts():
    machine = Machine(started(), opens(), closes())
    call = machine.gated_calls["g"]
    assert (machine.calls, call.is_listed, call.call.name) == ([], False, "")
    machine.feed(runs())
    assert (machine.calls, call.is_listed, call.call.name) == ([call.call], True, "a")


def test_a_step_that_is_stored_late_finds_the_tools_that_ran():
    machine = Machine(started(), runs("1", "a"), runs("2", "b"), step(asks("b", "renamed", "new")))
    assert [(call.key, call.name) for call in machine.calls] == [
        ("1", "renamed"),
        ("2", "b"),
        (None, "new"),
    ]


@pytest.mark.parametrize(
    ("names", "before", "name", "place"),
    [
        ("ab", [], "b", 1),
        ("ab", [], "alias", 0),
        ("aa", [runs("0")], "a", 1),
        ("aa", [opens()], "a", 1),
        ("aa", [opens(), closes("deny"), DONE], "a", 1),
        ("a", [opens(), closes("deny")], "a", 0),
        ("aa", [opens("0"), DONE, opens("0b", key="0"), opens(), closes()], "a", 1),
        ("aa", [opens("0"), closes(gate_id="0"), DONE, opens(), closes()], "a", 1),
        ("a", [opens(), closes("deny"), step(result())], "a", 1),
    ],
)
def test_a_start_goes_to_the_call_that_fits_best(names, before, name, place):
    machine = asked(*names)
    machine.feed(*before, runs(name=name))
    assert [call.key for call in machine.calls].index("k") == place
    assert "".join(call.name for call in machine.calls).startswith(names)


@pytest.mark.parametrize(
    ("before", "place"),
    [
        ([], 0),
        ([opens("0")], 1),
        ([runs()], 1),
        ([step(result())], 1),
        ([opens("0"), runs(name="b")], 1),
        ([opens("0"), opens("1")], 0),
        ([opens("0"), opens("1", key="g"), closes("deny", "1")], 1),
        ([opens("0", key="g"), closes(gate_id="0"), step(result())], 1),
        ([opens("0", "another id", key="g")], 0),
    ],
)
def test_a_gate_goes_to_the_call_that_fits_best(before, place):
    machine = asked("a", "b")
    machine.feed(*before, opened := opens())
    assert [call.gate for call in machine.calls].index(opened.gate) == place
    assert machine.calls[place].answer is None


@pytest.mark.parametrize(
    ("before", "told", "results"),
    [
        ([], "1", ["1", None, None]),
        ([opens()], "1", [None, "1", None]),
        ([opens("0"), opens("1"), opens("2")], "1", ["1", None, None]),
        ([runs(name="c"), ends()], "1", [None, None, "1"]),
        ([runs(name="c"), ends()], "12", ["2", None, "1"]),
        ([runs(name="c"), ends()], "123", ["1", "2", "3"]),
        ([step(result("0")), runs(name="c"), ends()], "12", ["0", "1", "2"]),
        ([step(result("0"), result("0")), step(result("0"))], "1", ["0", "0", "1"]),
    ],
)
def test_results_come_in_order_or_else_as_their_calls_end(before, told, results):
    machine = asked("a", "b", "c")
    machine.feed(*before, step(*map(result, told)))
    assert machine.results == results


def test_a_result_may_come_in_a_later_turn_but_replaces_nothing_there():
    machine = asked("a")
    machine.feed(started("other", "sub"), step(result("wrong loop"), **at("other", "sub")))
    machine.feed(started("next"), step(result("late"), result("orphan", "x"), turn_id="next"))
    machine.feed(step(result("again"), turn_id="next"))
    assert machine.results == ["late"]


@pytest.mark.parametrize(
    ("between", "step_id", "results"),
    [
        ([], None, ["ok", None]),
        ([], "a step of the turn's", [None, "ok"]),
        ([step(hr.Message.user("And?"))], None, [None, "ok"]),
        ([runs()], None, [None, "ok"]),
        ([runs("clock", call_id=None)], None, ["ok", None, None]),
        ([hr.TurnStarted(**at("child", "sub"))], None, [None, "ok"]),
    ],
)
def test_steps_with_nothing_between_them_are_one_reply(between, step_id, results):
    machine = asked("a")
    machine.feed(*between, step(asks("b"), step_id=step_id), step(result()))
    assert machine.results == results


def test_each_reply_of_a_long_turn_has_its_own_calls():
    machine = Machine(started())
    for number in range(4):
        machine.feed(step(asks("a"), step_id=str(number)))
    machine.feed(runs(), step(asks("a")), runs("2"), step(asks("a")), step(result()))
    assert [call.key for call in machine.calls] == [None, None, None, "k", "2", None]
    assert machine.results == [None] * 5 + ["ok"]


def test_a_retracted_call_stays_listed_only_if_it_started():
    machine = Machine(started(), reply := step(asks("a", "b")), runs(name="b"), retracts(reply))
    assert [call.name for call in machine.calls] == ["b"]
    machine.feed(runs("late"))
    assert [call.name for call in machine.calls] == ["b", "a"]


@pytest.mark.parametrize("ran", [[], [runs(), ends()]])
def test_a_call_that_is_taken_back_and_stored_again_gets_the_result(ran):
    """As a framework's session does with `pop_item`."""
    machine = Machine(started(), reply := step(asks("a")), *ran, retracts(reply))
    machine.feed(step(asks("a")), step(result()))
    assert machine.results[-1] == "ok"


def test_a_retracted_result_goes_unless_another_has_replaced_it():
    machine = asked("a")
    machine.feed(first := step(result("1")), second := step(result("2")), retracts(first))
    assert machine.results == ["2"]
    machine.feed(retracts(second))
    assert (machine.results, machine.states) == ([None], ["done"])


EDITED = 'The person who approved this call changed its arguments: {"amount":25}'


@pytest.mark.parametrize(
    ("answer", "remark"),
    [
        (None, None),
        (closes(arguments={"order": 7, "amount": 40}), None),
        (closes(arguments={"order": 7, "amount": 25}), EDITED),
        (
            closes(arguments={"amount": 25}, text="Too much"),
            f"{EDITED}\nNote from the person who approved this call: Too much",
        ),
        (closes("deny", text="Too much"), None),
        (closes("deny", text="No"), "Note from the person who did not approve this call: No"),
        (closes("answer", text="Blue"), None),
        (closes("tool-output", text="42"), None),
    ],
)
def test_a_model_is_told_the_edits_and_the_note_that_the_result_lacks(answer, remark):
    gate = opens(arguments={"order": 7, "amount": 40}).gate
    assert tool_calls.remark(gate, answer, "Too much money") == remark
    assert tool_calls.remark(None, answer, "") is None


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (closes("deny"), "the call was denied, not approved."),
        (closes("deny", text="No"), "the call was denied. Reason: No"),
        (closes("answer", text="Blue"), "the call was not approved. Answer: Blue"),
        (closes(text="Fine"), "the call was approved, but it has not started."),
    ],
)
def test_a_call_that_did_not_run_says_why(answer, says):
    machine = asked("a")
    machine.feed(opens(), answer)
    assert machine.calls[0].explanation == f"Not run: {says}"
    assert tool_calls.state_after(answer) == machine.calls[0].state
