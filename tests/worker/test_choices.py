"""What a worker chooses to do with a session, and when."""

from datetime import UTC, datetime, timedelta

import pytest

import harness_replay as hr
from harness_replay.events.open_turns import OpenTurns
from harness_replay.worker.choices import Choice, Chooser, backoff_seconds
from tests.events.journal import at, opens

NOW = datetime(2030, 1, 1, tzinfo=UTC)
STARTED, PAUSED = hr.TurnStarted(**at()), hr.TurnPaused(**at())


def after(seconds):
    return NOW + timedelta(seconds=seconds)


def attempts(count, seconds_ago=1000, reason=None):
    resumed = hr.TurnResumed(**at(), created_at=after(-seconds_ago))
    return [STARTED, *[resumed] * count, hr.TurnPaused(**at(), reason=reason)]


def choose(events, takes=None):
    state = OpenTurns()
    for event in events:
        state.advance(event)
    return Chooser(None, takes, max_attempts=5).choose("chat", state, NOW)


def test_the_backoff_doubles_up_to_a_minute():
    assert [backoff_seconds(n) for n in (1, 2, 3, 7, 8, 10**6)] == [0.5, 1, 2, 32, 60, 60]


@pytest.mark.parametrize(
    ("events", "choice"),
    [
        ([], None),
        ([STARTED], Choice("recover")),
        ([hr.TurnQueued(**at())], Choice("start", "t")),
        ([hr.TurnQueued(**at(), agent_name="billing")], None),
        ([hr.TurnStarted(**at(), agent_name="billing")], None),
        (
            [hr.TurnStarted(**at(), agent_name="billing"), hr.TurnQueued(**at("q"))],
            Choice("recover"),
        ),
        (attempts(0, reason="forked"), None),
        (attempts(0), Choice("resume", "t")),
        (attempts(1, seconds_ago=0.25), Choice("resume", "t", 0.25)),
        (attempts(3, seconds_ago=-2), Choice("resume", "t", 4)),
        (attempts(3, seconds_ago=-2.5), Choice("resume", "t")),  # That clock is wrong.
        (attempts(1, reason="crashed"), Choice("resume", "t")),
        (attempts(2, reason="crashed"), Choice("resume", "t", suspect=True)),
        (attempts(4), Choice("resume", "t", suspect=True)),
        (attempts(5), Choice("give up", "t")),
        ([*attempts(1, seconds_ago=0), hr.TurnQueued(**at("q", "other"))], Choice("start", "q")),
        ([STARTED, opens("1", deadline=after(5)), opens("2"), PAUSED], None),
        ([STARTED, opens(deadline=after(-5)), PAUSED], Choice("resume", "t")),
        (
            [STARTED, opens("1", deadline=after(9)), opens("2", deadline=after(5)), PAUSED],
            Choice("resume", "t", 9),
        ),
    ],
)
def test_the_next_thing_to_do(events, choice):
    assert choose(events) == choice


@pytest.mark.parametrize("events", [attempts(0), [hr.TurnQueued(**at())]])
def test_takes_is_asked_about_each_turn(events):
    offered = []
    assert choose(events, takes=offered.append) is None
    expected = hr.ResumableTurn(session_id="chat", turn_id="t", loop_id="main")
    assert offered
    assert offered == [expected] * len(offered)
