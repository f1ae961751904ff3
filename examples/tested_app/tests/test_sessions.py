import pytest
import support


@pytest.mark.recordings("sessions")
async def test_the_agent_runs_as_recorded(harness_replay_rerun):
    await harness_replay_rerun(support.agent, mask=[r"\d{4}-\d\d-\d\d"])
