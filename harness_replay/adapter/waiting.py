"""Waiting until a turn has ended or needs a person."""

from harness_replay.adapter.watch import Watches
from harness_replay.errors import StoreClosedError
from harness_replay.events.base import now
from harness_replay.events.open_turns import ENDED_STATUSES, is_overdue
from harness_replay.events.turns import TranscriptTurn, TurnMachine
from harness_replay.journal.store import Journals
from harness_replay.session.origins import find_beginning, no_such_turn


async def wait_for_turn(
    journals: Journals, watches: Watches, session_id: str, turn_id: str
) -> TranscriptTurn:
    if (begun := await find_beginning(journals, session_id, turn_id)) is None:
        raise no_such_turn(session_id, turn_id)
    machine = TurnMachine()

    def turn() -> TranscriptTurn:
        node = machine.node(turn_id)
        assert node is not None
        return node.turn

    def is_settled() -> bool:
        gates = machine.open.gates_under(turn_id)
        return turn().status in ENDED_STATUSES or not all(is_overdue(g, now()) for g in gates)

    async def is_settled_at_the_tip() -> bool:
        """A gate that one event opens may be closed by a later one."""
        async with journals.events(session_id, max(begun.seq, machine.last_seq + 1)) as cursor:
            async for delivery in cursor:
                machine.apply(delivery)
                if turn().status in ENDED_STATUSES:
                    break
        return is_settled()

    if await is_settled_at_the_tip():
        return turn()
    async with watches.watch(session_id, machine.last_seq, None) as stream:
        async for delivery in stream:
            machine.apply(delivery)
            if delivery.seq is None or not is_settled():
                continue
            if turn().status in ENDED_STATUSES or await is_settled_at_the_tip():
                return turn()
    raise StoreClosedError("the harness was closed during the wait; connect again")
