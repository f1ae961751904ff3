import pickle

import pytest

import harness_replay as hr
from tests.support.events import Note


def test_the_header_is_filled_at_construction():
    first, second = Note(), Note()
    assert first.event_id != second.event_id
    assert first.created_at.utcoffset() is not None
    assert (first.session_id, first.loop_id, first.turn_id, first.step_id) == (None,) * 4
    assert (first.visibility, first.type) == ("public", "test.note")


def test_events_are_frozen():
    with pytest.raises(AttributeError):
        Note().text = "changed"


class Undotted(hr.Event, tag="note"): ...


class Untagged(hr.Event): ...


class Twin(hr.Event, tag="test.note"): ...


class Renamed(hr.Event, tag="test.renamed", tag_field="kind"): ...


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ([Undotted], "dotted tag"),
        ([Untagged], "dotted tag"),
        ([Note, Twin], "share the tag"),
        ([Renamed], "header"),
    ],
)
def test_a_class_that_cannot_be_stored_is_named(classes, message):
    with pytest.raises(ValueError, match=message):
        hr.connect("memory:", events=classes)


def test_only_event_classes_are_taken():
    with pytest.raises(TypeError):
        hr.connect("memory:", events=[Note()])


async def test_repeats_and_built_in_classes_do_no_harm(connect):
    harness = await connect("memory:", events=[Note, Note, hr.StepDone])
    assert await (await harness.session("chat")).publish(Note()) == 2


def test_errors_cross_a_process_boundary():
    error = pickle.loads(pickle.dumps(hr.GateNotOpenError("late", session_id="s", seq=3, by="a")))
    assert (str(error), error.session_id, error.seq, error.by) == ("late", "s", 3, "a")
