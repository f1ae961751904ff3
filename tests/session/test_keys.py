"""Stored journals are found under these ids, so a changed recipe would repeat finished work."""

import pytest

from harness_replay.session import keys

STORED = [
    (keys.turn_started, ("t",), "fecf15d2-0dfe-41ff-a5dc-7d0dc74ade30"),
    (keys.turn_queued, ("t",), "b86431cd-86ea-4ed6-af29-428db0b31fd7"),
    (keys.turn_context, ("t",), "2320e76b-9331-4c14-ab91-0844f79aa3fe"),
    (keys.retry_turn, ("t",), "c0d7bc04-f172-441b-aafa-d7da0e5b15dc"),
    (keys.subagent_turn, ("t", "k"), "a03e2e4b-43c3-4dda-a1f8-3b8b37be64ce"),
    (keys.step, ("t", "k"), "67a5a20e-83f5-47d9-a39e-6d7578dcf8b1"),
    (keys.exact_reply, ("t", "k"), "5e9fe5f8-e466-4871-a1ec-c2c8fda1b811"),
    (keys.gate, ("t", "k"), "c1f706a1-a520-4dde-a6c8-02a64b63e132"),
    (keys.gate_asked_again, ("t",), "d5429a1e-6ef9-4ab1-a215-69bf4835ba8a"),
    (keys.gate_prepared, ("t",), "86336e33-ff34-4c33-a27a-b715a9f48dcf"),
    (keys.gate_resolved, ("t",), "d3dbed9e-7e5d-4664-ad21-f2498223cc62"),
    (keys.tool_arguments, ("t", "k"), "6a4c04ff-a0ab-469f-a425-d963e48766af"),
    (keys.tool_outcome, ("t", "k"), "08311af0-fd56-4966-a057-680a2a6d9499"),
    (keys.later_tool_outcome, ("t", "k"), "955f1fb0-6c30-4515-aa1e-f9ab0a0dfde1"),
    (keys.compaction, ("t", "k"), "80724afa-5c5b-4f67-a36c-27a611ac65bc"),
]


@pytest.mark.parametrize(("recipe", "parts", "stored"), STORED)
def test_an_id_stays_as_it_is_stored(recipe, parts, stored):
    assert recipe(*parts) == stored


def test_a_key_is_text_that_can_be_stored():
    assert keys.checked_key("a\ud800").encode().startswith(b"a")
    with pytest.raises(TypeError, match=r"^a key must be text, not int$"):
        keys.checked_key(7)
    with pytest.raises(ValueError, match=r"^a key cannot be empty$"):
        keys.checked_key("")
