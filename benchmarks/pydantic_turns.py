"""What one Pydantic AI turn costs in a long conversation. The model takes no time."""

import os
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

from pydantic_ai import Agent, ModelMessagesTypeAdapter, RequestUsage
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.models.function import AgentInfo, FunctionModel

import harness_replay as hr
from benchmarks.measure import Bench, Row, check
from benchmarks.turn_costs import WINDOW, Peer, Side, answer, lengths, prompt, whole, windowed
from harness_replay import seam
from harness_replay.integrations.pydantic_ai import Journal, notes

os.environ.update(PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1")

# So that a writer finds recorded requests to build on, as it would after real runs.
_REAL_TURNS = 16


class _Shop:
    def __init__(self, *, window: bool) -> None:
        self.sent = 0
        processors = [ProcessHistory(self._window)] if window else []
        self.agent = Agent(
            FunctionModel(self._reply), instructions="Be kind.", capabilities=processors
        )

    async def _window(self, messages: list[ai.ModelMessage]) -> list[ai.ModelMessage]:
        return messages[-WINDOW - 1 :]

    async def _reply(self, messages: list[ai.ModelMessage], info: AgentInfo) -> ai.ModelResponse:
        self.sent = len(messages)
        usage = RequestUsage(input_tokens=1, output_tokens=1)  # Or else it counts every word.
        return ai.ModelResponse([ai.TextPart(answer())], usage=usage)

    async def turn(self, session: hr.Session) -> None:
        await self.agent.run(prompt(), capabilities=[Journal(session, stream=False)])


async def _fill(session: hr.Session, shop: _Shop, turns: int) -> list[ai.ModelMessage]:
    """As runs would, but without the time that each takes to go through the whole history."""
    history = []
    for _ in range(turns):
        result = await shop.agent.run(text := prompt())
        history += result.all_messages()
        asked, answered = map(notes.StoredMessage.of, result.all_messages())
        async with session.turn(text) as turn:
            await turn.publish(
                notes.MessagesNote(messages=[asked], shown_by=seam.start_id(turn.id)).event()
            )
            claim = seam.ModelClaim(turn, "reply", None)
            await claim.begin()
            await claim.finish(
                hr.Message.assistant(result.output), exact=notes.ReplyNote(message=answered)
            )
    return history


async def _whole(bench: Bench, turns: int) -> AsyncIterator[Row]:
    shop, store, file = _Shop(window=False), bench.scratch(), bench.scratch() / "messages.json"

    async def turn(session: hr.Session) -> None:
        await shop.turn(session)
        check("the whole history was sent", shop.sent > 2 * turns, True)

    async with hr.connect(store) as harness, harness.session("long") as session:
        filled = turns - _REAL_TURNS
        file.write_bytes(ModelMessagesTypeAdapter.dump_json(await _fill(session, shop, filled)))
        for _ in range(_REAL_TURNS):
            await shop.turn(session)
            await _in_file(shop, file)
    in_memory = Peer("Pydantic AI with no store", partial(_in_memory, shop, file))
    stored = Peer("Pydantic AI with a JSON file", lambda: partial(_in_file, shop, file))
    label = f"A turn with the whole history of {turns:,} turns"
    async for row in whole(bench, store, label, turn, in_memory=in_memory, stored=stored):
        yield row


def _in_memory(shop: _Shop, file: Path) -> Side:
    history = ModelMessagesTypeAdapter.validate_json(file.read_bytes())

    async def turn() -> None:
        history[:] = (await shop.agent.run(prompt(), message_history=history)).all_messages()

    return turn


async def _in_file(shop: _Shop, file: Path) -> None:
    history = ModelMessagesTypeAdapter.validate_json(file.read_bytes())
    result = await shop.agent.run(prompt(), message_history=history)
    with file.open("wb") as output:
        output.write(result.all_messages_json())
        output.flush()
        os.fsync(output.fileno())


async def run(bench: Bench) -> AsyncIterator[Row]:
    shop = _Shop(window=True)
    async for row in windowed(bench, bench.scratch(), "A turn", shop.turn):
        yield row
    check("the messages sent", shop.sent, WINDOW + 1)
    async for row in _whole(bench, lengths(bench)[1]):
        yield row
