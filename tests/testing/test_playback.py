import asyncio
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

import harness_replay as hr
from harness_replay.testing import Recording
from tests.support.events import Note, collect, records
from tests.testing.conftest import seq_of


def ids(deliveries):
    return [(event.event_id, seq) for event, seq in deliveries if seq is not None]


async def test_every_record_lands_at_its_own_seq(recording, harness):
    async with recording.play(harness) as playback:
        for seq in (stored.seq for stored in recording._records if stored.end):
            await playback.advance(seq)
            assert playback.seq == playback.session.last_seq == seq
            assert playback.session.open_gates == await harness.open_gates()
            assert len(playback.session.open_gates) == len(recording.open_gates(seq))
    played = await records(harness, "chat")
    assert [r.id for r, _ in played[1:]] == [stored.id for stored in recording._records[1:]]
    assert (await harness.transcript("chat")).messages() == recording.transcript().messages()
    async with harness.session("chat") as session:
        assert await session.publish(Note()) == recording.last_seq + 2


@pytest.mark.parametrize("tokens", [True, False])
async def test_live_readers_get_tokens_and_events(recording, connect, tokens):
    async with recording.play(await connect("memory:"), tokens=tokens) as playback:
        stream = hr.Adapter.new(playback.session).subscribe()
        await playback.advance()
    deliveries = await collect(stream)
    assert ids(deliveries) == ids(recording.deliveries)
    streamed = "".join(event.text for event, seq in deliveries if seq is None)
    assert streamed == "Look it up.Let me check. 🙂Mail sent.Refunded." * tokens


async def test_it_can_stop_in_the_middle_of_a_step(recording, connect):
    harness, transcript = await connect("memory:"), hr.Transcript()
    before = seq_of(recording, hr.StepDone) - 1
    async with recording.play(harness) as playback:
        await playback.advance(before, draft=True)
        async with harness.watch("chat") as stream:
            while not (transcript.turns and transcript.turns[0].draft):
                transcript.apply(await anext(stream))
        assert playback.seq == before
    [turn] = transcript.turns
    assert (turn.thinking_draft, turn.draft) == ("Look it up.", "Let me check. 🙂")


async def test_a_live_answer_stands_for_the_recorded_one(recording, harness):
    async with recording.play(harness) as playback:
        await playback.advance(seq_of(recording, hr.GateResolved) - 2)
        [gate] = await harness.open_gates()
        await harness.answer("chat", gate.id, "approve", by="the test")
        await playback.advance()
    history = await collect(harness.history("chat"))
    assert ids(history) == ids(recording.deliveries)
    assert [e.by for e, _ in history if isinstance(e, hr.GateResolved)] == ["the test"]


async def test_another_answer_than_the_recorded_one_stops_it(recording, harness):
    async with recording.play(harness) as playback:
        await playback.advance(seq_of(recording, hr.GateOpened))
        await playback.session.answer(playback.session.open_gates[0].id, "deny")
        with pytest.raises(hr.GateNotOpenError, match=r"'deny'.*'approve'"):
            await playback.advance()
        assert (await harness.transcript("chat")).turns[0].tool_calls == []


@pytest.mark.parametrize("left", [timedelta(hours=1), timedelta(0)])
async def test_an_old_gate_has_the_time_that_it_had_then(export, connect, left):
    then = datetime(2001, 1, 1, tzinfo=UTC)
    lines = [msgspec.json.decode(line) for line in export.read_bytes().splitlines()]
    for body in (line.get("body", {}) for line in lines):
        if body.get("type") == "GateOpened" and body["gate"]["deadline"]:
            body["created_at"], body["gate"]["deadline"] = then, then + left
    export.write_bytes(msgspec.json.Encoder().encode_lines(lines))
    recording, harness = await Recording.load(export, events=[Note]), await connect("memory:")
    async with recording.play(harness) as playback:
        before = datetime.now(UTC)
        await playback.advance(seq_of(recording, hr.GateOpened))
        assert before + left <= playback.session.open_gates[0].deadline <= datetime.now(UTC) + left
        await playback.advance()  # The timer has written no expiry of its own.
    assert ids(await collect(harness.history("chat"))) == ids(recording.deliveries)


async def test_cancelled_and_concurrent_advances_repeat_nothing(recording, harness):
    async with recording.play(harness) as playback:
        while playback.seq < seq_of(recording, hr.ToolStarted):
            advancing = asyncio.create_task(playback.advance())
            await asyncio.sleep(0)
            advancing.cancel()
            await playback.advance(playback.seq)
        await asyncio.gather(playback.advance(), playback.advance())
    assert ids(await collect(harness.history("chat"))) == ids(recording.deliveries)


async def test_types_are_those_of_the_harness_that_plays(export, connect):
    recording = await Recording.load(export, unknown="keep")
    for options, kind in (({}, Note), ({"events": [], "unknown": "keep"}, hr.UnknownEvent)):
        async with recording.play(await connect("memory:", **options)) as playback:
            subscription = playback.session.subscribe()
            await playback.advance()
        assert [type(e) for e, _ in await collect(subscription) if e.type == "test.note"] == [kind]
    async with recording.play(await connect("memory:", events=[])) as playback:
        with pytest.raises(hr.InvalidEventError, match=r"test\.note.*events="):
            await playback.advance()


async def test_misuse_is_refused(recording, connect):
    harness = await connect("memory:")
    async with recording.play(harness) as playback:
        await playback.advance(3)
        with pytest.raises(ValueError, match="seq 3 is played"):
            await playback.advance(2)
        with pytest.raises(ValueError, match="ends at"):
            await playback.advance(recording.last_seq + 1)
    with pytest.raises(hr.SessionClosedError):
        await playback.advance()
    with pytest.raises(hr.SessionExistsError):
        await recording.play(harness)
    assert await harness.store.tip("chat") == 3


async def test_of_racing_playbacks_one_writes(recording, harness):
    async def play():
        async with recording.play(harness) as playback:
            await playback.advance()

    outcomes = await asyncio.gather(play(), play(), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {type(None), hr.SessionExistsError}
    assert await harness.store.tip("chat") == recording.last_seq
