"""What one turn of a plain loop and of an OpenAI agent costs in a long conversation.

The model takes no time.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any

from agents import Agent, Model, ModelResponse, Runner, SQLiteSession, Usage, set_tracing_disabled
from agents.testing import assistant_message

import harness_replay as hr
from benchmarks.measure import Bench, Row, check
from harness_replay.integrations.openai_agents import JournalSession
from harness_replay.integrations.openai_agents import run as run_agent

set_tracing_disabled(True)

_WINDOW = 20
_PROMPT = "Where is my order? " * 5
_ANSWER = "It left the warehouse this morning. " * 8
# Some work falls on one turn in many, so a sample is the mean of this many.
_WINDOWED_TURNS = 30


class _Shop(Model):
    def __init__(self) -> None:
        self.sent = 0
        self.replies = 0
        self.agent = Agent(name="shop", instructions="Be kind.", model=self)

    async def get_response(self, *args: Any, **given: Any) -> ModelResponse:
        self.sent, self.replies = len(given["input"]), self.replies + 1
        reply = assistant_message(_ANSWER, item_id=f"msg_{self.replies}")
        return ModelResponse([reply], Usage(), None)

    def stream_response(self, *args: Any, **given: Any) -> AsyncIterator[Any]:
        raise NotImplementedError

    async def agent_turn(self, session: hr.Session, limit: int | None = _WINDOW) -> None:
        items = JournalSession(session, session_settings={"limit": limit})
        await run_agent(self.agent, _PROMPT, session=items, stream=False)

    async def plain_turn(self, session: hr.Session) -> None:
        async def ask(request: dict[str, Any]) -> hr.Message:
            self.sent = len(request["messages"])
            return hr.Message.assistant(_ANSWER)

        async with session.turn(_PROMPT) as turn:
            await turn.model("reply", ask, {"messages": await turn.history(limit=_WINDOW)})


_Turn = Callable[[hr.Session], Awaitable[None]]


async def _mean_ms(turn: Callable[[], Awaitable[object]], turns: int = 1) -> float:
    started = perf_counter()
    for _ in range(turns):
        await turn()
    return (perf_counter() - started) * 1000 / turns


async def _reopened(harness: hr.Harness, session_id: str, turn: _Turn) -> None:
    async with harness.session(session_id) as session:
        await turn(session)


async def _alternating(bench: Bench, sides: dict[str, Any], turns: int) -> dict[str, list[float]]:
    """Turn by turn, so that a busy moment of the machine falls on both sides."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(min(bench.rounds, 5)):
        totals = dict.fromkeys(sides, 0.0)
        for _ in range(turns):
            for name, side in sides.items():
                totals[name] += await _mean_ms(side)
        for name, total in totals.items():
            samples[name].append(total / turns)
    return samples


async def _windowed(
    bench: Bench, harness: hr.Harness, kind: str, turn: _Turn, lengths: tuple[int, int]
) -> AsyncIterator[Row]:
    (short, long), turns = lengths, bench.size(_WINDOWED_TURNS, 2)
    async with harness.session("short") as few, harness.session("long") as many:
        sides = {"short": partial(turn, few), "long": partial(turn, many)}
        await _mean_ms(sides["short"], short)
        await _mean_ms(sides["long"], long)
        held = await _alternating(bench, sides, turns)
    opened = {name: partial(_reopened, harness, name, turn) for name in sides}
    reopened = await _alternating(bench, opened, turns // 2)
    for how, samples in (("kept open", held), ("opened for it", reopened)):
        label = f"{kind} with a window after {long:,} turns, the session {how}"
        peer = f"after {short:,} turns"
        yield Row(label, "ms", samples["long"], peer, samples["short"], cost=1.3)


async def _whole(bench: Bench, harness: hr.Harness, shop: _Shop) -> AsyncIterator[Row]:
    """On the long session that the windowed turns have left."""
    turn = partial(shop.agent_turn, limit=None)
    with contextlib.closing(SQLiteSession("long", bench.scratch() / "agents.db")) as sqlite:
        theirs = partial(_mean_ms, partial(Runner.run, shop.agent, _PROMPT, session=sqlite))
        async with harness.session("long") as session:
            await turn(session)
            await sqlite.add_items(history := await JournalSession(session).get_items())
            check("the items sent", shop.sent, len(history) - 1)
            ours = partial(_mean_ms, partial(turn, session))
            held = await bench.interleave({"ours": ours, "theirs": theirs})
        ours = partial(_mean_ms, partial(_reopened, harness, "long", turn))
        reopened = await bench.interleave({"ours": ours, "theirs": theirs})
    for how, samples in (("kept open", held), ("opened for it", reopened)):
        turns = len(history) // 2
        label = f"An OpenAI agent's turn with all of {turns:,} turns, the session {how}"
        yield Row(label, "ms", samples["ours"], "SQLiteSession", samples["theirs"], cost=1.2)


async def run(bench: Bench) -> AsyncIterator[Row]:
    shop, lengths = _Shop(), bench.size((200, 2000), (12, 24))
    async with hr.connect(bench.scratch()) as harness:
        async for row in _windowed(bench, harness, "A plain turn", shop.plain_turn, lengths):
            yield row
    check("the messages sent", shop.sent <= _WINDOW + 1, True)
    async with hr.connect(bench.scratch()) as harness:
        kind = "An OpenAI agent's turn"
        async for row in _windowed(bench, harness, kind, shop.agent_turn, lengths):
            yield row
        check("the items sent", shop.sent, _WINDOW + 1)
        async for row in _whole(bench, harness, shop):
            yield row
