"""Journals that earlier releases wrote still give their history, and their paused turn resumes."""

import pytest

from harness_replay.operations import import_session
from harness_replay.seam import call_key
from tests.integrations.shops import approve_all, told
from tests.integrations.write_samples import SAMPLES


@pytest.fixture
def target(shared_target):
    return shared_target


@pytest.mark.parametrize("version", ["v1", "v2"])
async def test_a_stored_sample_goes_on(shop, framework, harness, version):
    await import_session(harness, SAMPLES / f"{framework}.{version}.jsonl")
    async with harness.session("chat") as session:
        assert [gate.body for gate in session.open_gates] == ['{"order": 3}']
        await approve_all(session)
        assert await shop.run(session) == "All done. "
        await shop.run(session, "thanks")
    assert shop.ran == ["refund:3"]
    assert told(shop) == ["refund 1 ok", "lookup 2 ok", "refund 3 ok"]
    assert "oops" not in str(shop.requests)


def test_the_recipe_for_keys_is_frozen():
    assert call_key("refund", {"order": 3}) in (SAMPLES / "pydantic_ai.v1.jsonl").read_text()
