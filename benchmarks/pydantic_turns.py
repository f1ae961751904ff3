"""What one Pydantic AI turn costs in a long conversation. The model takes no time."""

import os
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from pydantic_ai import Agent, ModelMessagesTypeAdapter, RequestUsage
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.models.function import AgentInfo, FunctionModel

import harness_replay as hr
from benchmarks.measure import Bench, Row, check
from harness_replay import seam
from harness_replay.integrations.pydantic_ai import Journal, notes

os.environ.update(PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1")

_WINDOW = 21
_PROMPT = "Where is my order? " * 5
_ANSWER = "It left the warehouse this morning. " * 8
# A snapshot falls on one turn in several, so a sample is the mean of more than that.
_WINDOWED_TURNS = 20
# So that a writer finds recorded requests to build on, as it would after real runs.
_REAL_TURNS = 20


class _Shop:
    def __init__(self, *, window: bool) -> None:
        self.sent = 0
        processors = [ProcessHistory(self._window)] if window else []
        self.agent = Agent(
            FunctionModel(self._reply), instructions="Be kind.", capabilities=processors
        )

    async def _window(self, messages: list[ai.ModelMessage]) -> list[ai.ModelMessage]:
        return messages[-_WINDOW:]

    async def _reply(self, messages: list[ai.ModelMessage], info: AgentInfo) -> ai.ModelResponse:
        self.sent = len(messages)
        usage = RequestUsage(input_tokens=1, output_tokens=1)  # Or else it counts every word.
        return ai.ModelResponse([ai.TextPart(_ANSWER)], usage=usage)

    async def turn(self, session: hr.Session) -> None:
        await self.agent.run(_PROMPT, capabilities=[Journal(session, stream=False)])

    async def turn_ms(self, session: hr.Session, turns: int = 1) -> float:
        started = perf_counter()
        for _ in range(turns):
            await self.turn(session)
        return (perf_counter() - started) * 1000 / turns

    async def reopened_ms(self, harness: hr.Harness, session_id: str, turns: int = 1) -> float:
        started = perf_counter()
        for _ in range(turns):
            async with harness.session(session_id) as session:
                await self.turn(session)
        return (perf_counter() - started) * 1000 / turns


async def _windowed(bench: Bench, short: int, long: int) -> AsyncIterator[Row]:
    shop, turns = _Shop(window=True), bench.size(_WINDOWED_TURNS, 2)
    async with hr.connect(bench.scratch()) as harness:
        async with harness.session("short") as few, harness.session("long") as many:
            await shop.turn_ms(few, short)
            await shop.turn_ms(many, long)
            sides = {
                "short": partial(shop.turn_ms, few, turns),
                "long": partial(shop.turn_ms, many, turns),
            }
            held = await bench.interleave(sides, at_most=5)
        sides = {name: partial(shop.reopened_ms, harness, name, turns) for name in sides}
        reopened = await bench.interleave(sides, at_most=5)
    check("the messages sent", shop.sent, _WINDOW)
    for how, samples in (("kept open", held), ("opened for it", reopened)):
        label = f"A turn with a window after {long:,} turns, the session {how}"
        yield Row(
            label, "ms", samples["long"], f"after {short:,} turns", samples["short"], cost=1.3
        )


async def _fill(session: hr.Session, pair: list[ai.ModelMessage], turns: int) -> None:
    """As runs would, but without the time that each takes to go through the whole history."""
    for _ in range(turns):
        asked, answered = map(notes.StoredMessage.of, pair)
        async with session.turn(_PROMPT) as turn:
            await turn.publish(
                notes.MessagesNote(messages=[asked], shown_by=seam.start_id(turn.id)).event()
            )
            claim = seam.ModelClaim(turn, "reply", None)
            await claim.begin()
            await claim.finish(
                hr.Message.assistant(_ANSWER), exact=notes.ReplyNote(message=answered)
            )


async def _whole(bench: Bench, turns: int) -> AsyncIterator[Row]:
    shop, file = _Shop(window=False), bench.scratch() / "messages.json"
    pair = (await shop.agent.run(_PROMPT)).all_messages()
    file.write_bytes(ModelMessagesTypeAdapter.dump_json(pair * turns))
    history = ModelMessagesTypeAdapter.validate_json(file.read_bytes())

    async def in_memory_ms() -> float:
        started = perf_counter()
        history[:] = (await shop.agent.run(_PROMPT, message_history=history)).all_messages()
        return (perf_counter() - started) * 1000

    async with hr.connect(bench.scratch()) as harness:
        async with harness.session("chat") as session:
            await _fill(session, pair, turns - _REAL_TURNS)
            await shop.turn_ms(session, _REAL_TURNS)
            check("the messages sent", shop.sent, 2 * turns - 1)
            sides: dict[str, Any] = {"ours": partial(shop.turn_ms, session), "theirs": in_memory_ms}
            held = await bench.interleave(sides)
        sides = {
            "ours": partial(shop.reopened_ms, harness, "chat"),
            "theirs": partial(_in_file_ms, shop, file),
        }
        reopened = await bench.interleave(sides)
    for how, peer, samples in (
        ("kept open", "Pydantic AI with no store", held),
        ("opened for it", "Pydantic AI with a JSON file", reopened),
    ):
        label = f"A turn with the whole history of {turns:,} turns, the session {how}"
        yield Row(label, "ms", samples["ours"], peer, samples["theirs"], cost=1.2)


async def _in_file_ms(shop: _Shop, file: Path) -> float:
    started = perf_counter()
    history = ModelMessagesTypeAdapter.validate_json(file.read_bytes())
    result = await shop.agent.run(_PROMPT, message_history=history)
    with file.open("wb") as output:
        output.write(result.all_messages_json())
        output.flush()
        os.fsync(output.fileno())
    return (perf_counter() - started) * 1000


async def run(bench: Bench) -> AsyncIterator[Row]:
    short, long = bench.size((200, 2000), (12, 24))
    async for row in _windowed(bench, short, long):
        yield row
    async for row in _whole(bench, long):
        yield row
