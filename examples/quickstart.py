"""Record a session, lose a reader and repair it, then restore everything from disk.

python examples/quickstart.py [DIRECTORY]
"""

import asyncio
import sys
import tempfile

import harness_replay as hr

SESSION = "chat-1"
PROGRESS_EVENTS = 3000  # The hub holds 1,024 for a reader.


class Progress(hr.Event, tag="shop.progress", kw_only=True):
    orders_checked: int


async def refund(order: int) -> str:
    return f"order {order} refunded"


async def say(turn: hr.Turn, text: str, key: str) -> None:
    for word in text.split(" "):
        turn.delta(word + " ")  # Live only.
        await asyncio.sleep(0.01)
    await turn.step(text, key=key)  # Durable.


async def agent(turn: hr.Turn, order: int) -> None:
    """With its keys, this can run again after a crash and repeat nothing."""
    await say(turn, f"Let me look at order {order}.", key="intro")
    answer = await turn.ask("refund", f"Refund order {order}?", private={"card": "4242"})
    if answer.action == "approve":
        await say(turn, f"Done: {await turn.once('refund', refund, order)}.", key="outro")


async def show_and_approve(adapter: hr.Adapter, stream: hr.EventStream) -> list[hr.Delivery]:
    durable = []
    async for delivery in stream:
        event = delivery.event
        if delivery.seq is not None:
            durable.append(delivery)
        if isinstance(event, hr.TokenDelta):
            print("   " * (event.offset == 0) + event.text, end="", flush=True)
        elif isinstance(event, hr.StepDone):
            print()
        elif isinstance(event, hr.GateOpened):
            print(f"   [{event.gate.title}] approve")
            await adapter.answer(event.gate.id, "approve", by="quickstart")
        elif isinstance(event, hr.TurnDone):
            break
    return durable


async def record(harness: hr.Harness) -> None:
    session = await harness.session(SESSION)
    adapter = await hr.Adapter.restore(session, harness.store)
    async with adapter, adapter.subscribe() as stream:
        print("1. A streaming turn with a tool approval")
        reader = asyncio.create_task(show_and_approve(adapter, stream))
        async with session.turn("Refund order 7", abandon=True) as turn:
            await agent(turn, 7)
        while_approving = await reader

        print(f"2. The reader stalls while {PROGRESS_EVENTS:,} events are published")
        unrepaired = session.subscribe()
        for start in range(0, PROGRESS_EVENTS, 100):
            await session.publish(*(Progress(orders_checked=start + n) for n in range(100)))
        async with session.turn("Refund order 8") as turn:
            await turn.open_gate("refund", "Refund order 8?")  # Leaving now pauses the turn.
        await session.aclose()

        try:
            async for _ in unrepaired:
                pass
        except hr.SubscriptionLossError:
            print("   The hub dropped it: a raw subscription ends in SubscriptionLossError.")
        seen = [*adapter.backlog, *while_approving, *[d async for d in stream if d.seq]]
    stored = [delivery async for delivery in harness.history(SESSION)]
    if seen != stored:
        raise SystemExit("the reader and the journal differ")
    print(f"   Its adapter repaired the gap: {len(seen):,} events, each once and in order.")


async def restore(harness: hr.Harness) -> None:
    print("3. After a restart, from disk")
    session = await harness.session(SESSION)
    async with await hr.Adapter.restore(session, harness.store) as adapter:
        for message in adapter.transcript.messages():
            print(f"   {message.role}: {message.text}")
        for gate in adapter.pending_gates.values():
            print(f"   Still open: {gate.title} ({' / '.join(gate.actions)})")


async def main(directory: str) -> None:
    for stage in (record, restore):
        async with hr.connect(directory, events=[Progress]) as harness:
            await stage(harness)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else scratch))
