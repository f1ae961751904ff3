"""What watchers share with a writer in their own harness."""

import harness_replay as hr
from harness_replay.journal.state import SessionState
from tests.support.events import Note, take, texts, until


async def test_a_watched_local_event_is_folded_once(harness, session, monkeypatch):
    folded, apply = [], SessionState.apply

    def counting(state, record, seq):
        folded.append(seq)
        apply(state, record, seq)

    async with harness.watch("chat") as stream:
        monkeypatch.setattr(SessionState, "apply", counting)
        await session.publish(Note(text="a"), Note(text="b"))
        assert texts(await take(stream, 2)) == ["a", "b"]
    assert folded == [2, 3]


async def test_following_another_writer_leaves_the_former_ones_state_alone(shared_target, connect):
    here, there = await connect(shared_target), await connect(shared_target)
    async with here.watch("chat") as stream:
        async with here.session("chat") as first:
            gate = await first.open_gate("k", "Go?")
        last_seq = first.last_seq
        await there.answer("chat", gate.id, "approve")
        await until(stream, hr.GateResolved)
        assert (first.last_seq, first.open_gates) == (last_seq, [gate])
        async with here.session("chat") as again:
            await again.publish(Note(text="back"))
        assert texts(await take(stream, 1)) == ["back"]
