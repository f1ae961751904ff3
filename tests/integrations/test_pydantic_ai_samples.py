"""Pydantic AI histories that earlier versions stored."""

from pydantic_ai import Agent

import harness_replay as hr
from harness_replay.integrations.pydantic_ai import Journal
from harness_replay.operations import import_session
from tests.integrations.pydantic_models import outline, playing
from tests.integrations.shops import PydanticShop, approve_all, told
from tests.integrations.write_samples import SAMPLES

# A history that was taken over, a regenerated turn, structured output, `run_stream`, a processor,
# a cancelled turn, and at the end a refused prompt that made the next turn fail too.
EVENTFUL = SAMPLES / "pydantic_ai.v1.eventful.jsonl"
BEFORE_THE_REFUSAL = [
    *("Rules.", "old", "re one", "count", "final_result()", "Final result processed."),
    *("streamed", "re streamed", "trim", "re trim", "stop", "two", "re two"),
]


async def test_a_released_history_goes_on_without_its_refused_prompt(harness):
    await import_session(harness, EVENTFUL)
    sent = []
    agent = Agent(playing("Three.", "Four.", "Five.", sent=sent))
    for prompt in ("three", "four"):
        async with harness.session("chat") as session:
            await agent.run(prompt, capabilities=[Journal(session)])
    assert sent == [
        [*BEFORE_THE_REFUSAL, "three"],
        [*BEFORE_THE_REFUSAL, "three", "Three.", "four"],
    ]

    async with harness.session("chat") as session:
        (two,) = (
            t
            for t in (await session.transcript()).turns
            if t.messages and t.messages[0].text == "two"
        )
        await session.publish(hr.MessagesRetracted(event_ids=[e.event_id for e in two.events]))
        await agent.run("five", capabilities=[Journal(session)])
        assert outline(await Journal(session).messages()) == [*sent[-1], "Five."]
    assert sent[-1] == [*BEFORE_THE_REFUSAL[:-2], "three", "Three.", "four", "Four.", "five"]


async def test_a_paused_turn_of_the_second_version_goes_on(harness):
    await import_session(harness, SAMPLES / "pydantic_ai.v2.jsonl")
    shop = PydanticShop()
    async with harness.session("chat") as session:
        await approve_all(session)
        assert await shop.run(session) == "All done. "
    assert (shop.ran, told(shop)) == (["refund:3"], ["refund 1 ok", "lookup 2 ok", "refund 3 ok"])
