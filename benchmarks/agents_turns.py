"""What one turn of a plain loop and of an OpenAI agent costs in a long conversation.

The model takes no time.
"""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from agents import Agent, Model, ModelResponse, Runner, SQLiteSession, Usage, set_tracing_disabled
from agents.testing import assistant_message

import harness_replay as hr
from benchmarks.measure import Bench, Row, check
from benchmarks.turn_costs import WINDOW, Peer, answer, prompt, whole, windowed
from harness_replay.integrations.openai_agents import JournalSession
from harness_replay.integrations.openai_agents import run as run_agent

set_tracing_disabled(True)


class _Shop(Model):
    def __init__(self) -> None:
        self.sent = 0
        self.replies = 0
        self.agent = Agent(name="shop", instructions="Be kind.", model=self)

    async def get_response(self, *args: Any, **given: Any) -> ModelResponse:
        self.sent, self.replies = len(given["input"]), self.replies + 1
        reply = assistant_message(answer(), item_id=f"msg_{self.replies}")
        return ModelResponse([reply], Usage(), None)

    def stream_response(self, *args: Any, **given: Any) -> AsyncIterator[Any]:
        raise NotImplementedError

    async def agent_turn(self, session: hr.Session, limit: int | None = WINDOW) -> None:
        items = JournalSession(session, session_settings={"limit": limit})
        await run_agent(self.agent, prompt(), session=items, stream=False)

    async def plain_turn(self, session: hr.Session) -> None:
        async def ask(request: dict[str, Any]) -> hr.Message:
            self.sent = len(request["messages"])
            return hr.Message.assistant(answer())

        async with session.turn(prompt()) as turn:
            await turn.model("reply", ask, {"messages": await turn.history(limit=WINDOW)})


async def _whole(bench: Bench, store: Path, shop: _Shop) -> AsyncIterator[Row]:
    """On the long session that the windowed turns have left."""
    async with hr.connect(store) as harness, harness.session("long") as session:
        history = await JournalSession(session).get_items()
    with contextlib.closing(SQLiteSession("long", bench.scratch() / "agents.db")) as sqlite:
        await sqlite.add_items(history)
        items = len(history)
        del history
        label = f"An OpenAI agent's turn with all of {items // 2:,} turns"

        async def their_turn() -> None:
            await Runner.run(shop.agent, prompt(), session=sqlite)
            check("the whole history was sent", shop.sent > items, True)

        async def turn(session: hr.Session) -> None:
            await shop.agent_turn(session, limit=None)
            check("the whole history was sent", shop.sent > items, True)

        peer = Peer("SQLiteSession", lambda: their_turn)
        async for row in whole(bench, store, label, turn, in_memory=peer, stored=peer):
            yield row


async def run(bench: Bench) -> AsyncIterator[Row]:
    shop, store = _Shop(), bench.scratch()
    async for row in windowed(bench, bench.scratch(), "A plain turn", shop.plain_turn):
        yield row
    check("the messages sent", WINDOW - 1 <= shop.sent <= WINDOW + 1, True)
    async for row in windowed(bench, store, "An OpenAI agent's turn", shop.agent_turn):
        yield row
    check("the items sent", shop.sent, WINDOW + 1)
    async for row in _whole(bench, store, shop):
        yield row
