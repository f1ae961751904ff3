"""An agent that refunds orders, and the view that a front end would draw of it.

`python shop.py FILE` runs one conversation and exports it.
"""

import asyncio
import sys

import harness_replay as hr
from harness_replay.operations import export_session


class Refunded(hr.Event, tag="shop.refunded", kw_only=True):
    order: int


EVENTS = [Refunded]


async def refund(order: int) -> str:
    return f"Order {order} is refunded."


async def agent(turn: hr.Turn, order: int) -> None:
    await turn.step(f"Let me look at order {order}.", key="intro")
    answer = await turn.ask("refund", f"Refund order {order}?")
    if answer.action == "approve":
        receipt = await turn.once("refund", refund, order)
        await turn.step(receipt, key="outro", events=[Refunded(order=order)])
    else:
        await turn.step("I left the order as it is.", key="outro")


async def converse(session: hr.Session, order: int, action: str) -> None:
    """One turn, whose question is answered with `action`."""

    async def answer() -> None:
        async for event, _ in subscription:
            if isinstance(event, hr.GateOpened):
                await session.answer(event.gate.id, action, by="ops")
                return

    async with session.subscribe() as subscription, asyncio.TaskGroup() as tasks:
        tasks.create_task(answer())
        async with session.turn(f"Please refund order {order}.") as turn:
            await agent(turn, order)


class ChatView:
    def __init__(self) -> None:
        self.last_seq = 0
        self.lines: list[str] = []
        self.draft = ""
        self.questions: dict[str, str] = {}

    async def consume(self, stream: hr.EventStream) -> None:
        async for event, seq in stream:
            self._apply(event)
            if seq is not None:
                self.last_seq = seq

    def snapshot(self) -> object:
        return {"lines": self.lines, "draft": self.draft, "questions": self.questions}

    def _apply(self, event: hr.Event) -> None:
        match event:
            case hr.TurnStarted(message=hr.Message() as message):
                self.lines.append(f"you: {message.text}")
            case hr.TokenDelta(channel="text"):
                # After a reconnect the text so far comes again, from offset 0.
                self.draft = self.draft[: event.offset] + event.text
            case hr.StepDone():
                # Tokens may be dropped. The step is what counts.
                self.lines += [f"agent: {message.text}" for message in event.messages]
                self.draft = ""
            case hr.GateOpened():
                self.questions[event.gate.id] = event.gate.title
            case hr.GateResolved():
                del self.questions[event.gate_id]
            case Refunded():
                self.lines.append(f"(refund of order {event.order} booked)")


async def record(path: str) -> None:
    async with hr.connect("memory:", events=EVENTS) as harness:
        async with harness.session("chat-1") as session:
            await converse(session, 7, "approve")
            await converse(session, 8, "deny")
        await export_session(harness, "chat-1", path)


if __name__ == "__main__":
    asyncio.run(record(sys.argv[1]))
