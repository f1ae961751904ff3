import asyncio
import itertools
import logging
import re

import pytest

import harness_replay as hr
from harness_replay.testing import ConsumerCheckError, Recording, check_consumer
from tests.support.events import Note
from tests.testing.conftest import seq_of


class Right:
    def __init__(self):
        self.last_seq = 0
        self.lines, self.draft = [], ""

    async def consume(self, stream):
        async for event, seq in stream:
            self.apply(event)
            self.remember(seq)

    def apply(self, event):
        if not isinstance(event, hr.TokenDelta):
            self.lines.append(event.type)
            self.draft = ""
        elif event.channel == "text":
            self.draft = self.draft[: event.offset] + event.text

    def remember(self, seq):
        self.last_seq = seq or self.last_seq

    def snapshot(self):
        return {"lines": self.lines, "draft": self.draft}


class FoldsBatches:
    def __init__(self):
        self.transcript = hr.Transcript()

    @property
    def last_seq(self):
        return self.transcript.last_seq

    async def consume(self, stream):
        async with stream:
            while batch := await stream.next_batch():
                for delivery in batch:
                    self.transcript.apply(delivery)

    def snapshot(self):
        return [(turn, turn.draft) for turn in self.transcript.turns], self.transcript.open_gates


class StartsOver(Right):
    async def consume(self, stream):
        self.lines, self.draft = [], ""
        await super().consume(stream)

    def remember(self, seq):
        pass


class ReadsInAGroup(Right):
    async def consume(self, stream):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(super().consume(stream))


class CatchesTheBreak(Right):
    async def consume(self, stream):
        try:
            await super().consume(stream)
        except ConnectionError:
            return


@pytest.mark.parametrize("consumer", [Right, FoldsBatches])
async def test_a_right_consumer_passes(recording, consumer):
    await check_consumer(recording, consumer)


@pytest.mark.parametrize("consumer", [StartsOver, ReadsInAGroup, CatchesTheBreak])
async def test_other_right_designs_pass(recording, consumer):
    await check_consumer(recording, consumer, seqs=[0, 3, recording.last_seq])


class NeverResumes(Right):
    def remember(self, seq):
        pass


class ResumesEarly(Right):
    def remember(self, seq):
        super().remember(seq and seq - 1)


class ResumesLate(Right):
    def remember(self, seq):
        super().remember(seq and seq + 1)


class CountsEvents(Right):
    def remember(self, seq):
        self.last_seq += seq is not None


class TakesATokensSeq(Right):
    def remember(self, seq):
        self.last_seq = seq


class ForgetsOnReconnect(Right):
    async def consume(self, stream):
        self.lines = []
        await super().consume(stream)


class TrustsTokens(Right):
    def apply(self, event):
        if isinstance(event, hr.StepDone):
            self.lines.append(self.draft)
        super().apply(event)


class IgnoresOffsets(Right):
    def apply(self, event):
        if isinstance(event, hr.TokenDelta):
            self.draft += event.text
        else:
            super().apply(event)


class LosesItsBuffer(Right):
    async def consume(self, stream):
        buffer = []
        async for event, seq in stream:
            buffer.append(event)
            self.remember(seq)
        for event in buffer:
            self.apply(event)


class KeepsGatesInALocal(Right):
    async def consume(self, stream):
        titles = {}
        async for event, seq in stream:
            if isinstance(event, hr.GateOpened):
                titles[event.gate.id] = event.gate.title
            elif isinstance(event, hr.GateResolved):
                self.lines.append(titles[event.gate_id])
            self.remember(seq)


class StopsEarly(Right):
    async def consume(self, stream):
        async for event, _ in stream:
            self.apply(event)
            if isinstance(event, hr.TurnPaused):
                return


class ShowsNothing(Right):
    def snapshot(self):
        return None


class ShowsAClock(Right):
    clock = itertools.count()

    def snapshot(self):
        return next(self.clock)


@pytest.mark.parametrize(
    ("consumer", "message"),
    [
        (NeverResumes, r"reconnect after seq 3 \(TurnStarted\).*last_seq=0.*\n\+.*TurnStarted"),
        (ResumesEarly, r"reconnect after seq 3 .*last_seq=2 and differs at seq 7"),
        (ResumesLate, r"reconnect after seq 3 .*last_seq=4.*\n-.*StepDone"),
        (CountsEvents, r"reconnect after seq 3 .*last_seq=1 "),
        (TakesATokensSeq, r"reconnect in the step after seq 3 .*has last_seq=None"),
        (ForgetsOnReconnect, r"reconnect after seq 3 .*\n-.*TurnStarted"),
        (TrustsTokens, r"reconnect after the start.*\n-.*Let me check"),
        (IgnoresOffsets, r"in the step after seq 3 .*differs at the tokens before seq 4"),
        (LosesItsBuffer, r"reconnect after seq 3 .*last_seq=3.*\n-.*TurnStarted"),
        (KeepsGatesInALocal, r"reconnect after seq 6 \(GateOpened\).*failed with KeyError"),
        (StopsEarly, r"no fault.*returned before.*seq 10 \(GateResolved\) unread"),
        (ShowsNothing, r"no fault.*never changes its snapshot"),
        (ShowsAClock, r"no fault.*something else each time"),
    ],
)
async def test_a_wrong_consumer_is_caught(recording, consumer, message):
    with pytest.raises(ConsumerCheckError, match=re.compile(message, re.DOTALL)):
        await check_consumer(recording, consumer)


async def test_a_fault_at_any_one_seq_is_found(recording):
    for _, weak in recording.deliveries:

        class Weak(Right):
            async def consume(self, stream, weak=weak):
                if self.last_seq == weak:
                    self.lines.append("twice")
                await super().consume(stream)

        with pytest.raises(AssertionError, match=f"after seq {weak} ") as caught:
            await check_consumer(recording, Weak, seqs=None if weak < 7 else [weak])
        assert (caught.value.session_id, caught.value.seq) == ("chat", weak)


async def test_the_hub_really_drops_the_reader(recording, caplog):
    class MindsOnlyHubLoss(TrustsTokens):
        """Its empty steps show unless it has reconnected."""

        connections = 0

        async def consume(self, stream):
            self.connections += 1
            await super().consume(stream)

        def snapshot(self):
            return len(self.lines), self.connections > 1 or "" not in self.lines

    caplog.set_level(logging.INFO, "harness_replay")
    with pytest.raises(ConsumerCheckError, match="on a hub loss after seq 3 "):
        await check_consumer(recording, MindsOnlyHubLoss, seqs=[3])
    assert "fell behind" in caplog.text


async def test_a_position_past_the_tip_is_named(recording):
    with pytest.raises(ConsumerCheckError, match="ReplayGapError"):
        await check_consumer(recording, ResumesLate, seqs=[recording.last_seq])


async def test_a_private_seq_stands_for_the_public_one_before_it(recording):
    with pytest.raises(ConsumerCheckError) as caught:
        await check_consumer(recording, NeverResumes, seqs=[seq_of(recording, hr.GateOpened) - 1])
    assert caught.value.seq == seq_of(recording, hr.StepDone)


async def test_a_consumer_that_hangs_is_reported(recording):
    class Hangs(Right):
        async def consume(self, stream):
            await asyncio.Event().wait()

    with pytest.raises(ConsumerCheckError, match=r"took over 0\.05 s"):
        await check_consumer(recording, Hangs, run_seconds=0.05)


@pytest.mark.parametrize("options", [{"seqs": []}, {"seqs": [999]}, {"run_seconds": 0}])
async def test_a_check_of_nothing_is_refused(recording, options):
    with pytest.raises(ValueError):
        await check_consumer(recording, Right, **options)


async def test_odd_recordings_can_be_checked(connect):
    """Steps with no turn or no text, and a turn that never ended."""
    harness = await connect("memory:")
    session = await harness.session("odd")
    await session.publish(hr.StepDone(messages=[hr.Message.assistant("No turn")]), Note())
    await session.publish(hr.TurnStarted(turn_id="t"), hr.StepDone(turn_id="t"))
    await session.publish(hr.StepDone(turn_id="t", messages=[hr.Message.assistant("No step id")]))
    await session.publish(hr.InternalNote(topic="last"))
    await check_consumer(await Recording.capture(harness, "odd"), FoldsBatches)


async def test_a_step_may_be_longer_than_a_draft(connect):
    harness = await connect("memory:", draft_chars=8)
    async with harness.session("chat") as session, session.turn("Hello") as turn:
        await turn.step("A step of more than eight characters.")
    await check_consumer(await Recording.capture(harness, "chat"), Right)


async def test_a_path_is_no_recording(export):
    with pytest.raises(TypeError, match=r"Recording\.load"):
        await check_consumer(export, Right)
