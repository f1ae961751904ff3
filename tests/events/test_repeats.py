"""Retries that wait in the queue, and results and answers that could go to the wrong call."""

import pytest

import harness_replay as hr
from tests.events.journal import Machine, asks, at, closes, ends, opens, result, runs, started, step


def test_a_queued_retry_shares_the_keys_of_the_first_attempt():
    machine = Machine(started("a"), hr.TurnQueued(**at("b"), retry_of="a"))
    machine.feed(started("b", retry_of="a"))
    assert machine.node("b").keys_of == "a"


@pytest.mark.parametrize(
    ("names", "told", "results"),
    [("az", "1", [None, "1"]), ("abyz", "12", [None, None, "1", "2"])],
)
def test_too_few_results_go_to_the_calls_that_have_ended(names, told, results):
    machine = Machine(started(), step(asks(*names)))
    for name in names[len(names) // 2 :]:
        machine.feed(runs(name, name), ends(name))
    machine.feed(step(*map(result, told)))
    assert machine.results == results


def test_the_answer_to_a_question_changes_no_call():
    machine = Machine(started(), step(asks("a")), opens(call_id=None))
    [change] = machine.feed(closes())
    assert (change.call, change.answer.action, machine.states) == (None, "approve", ["requested"])
