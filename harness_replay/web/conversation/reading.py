"""Reading as much of a journal as a chat needs, and no more."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing

from starlette.requests import Request

from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event
from harness_replay.harness import Harness, journals_of
from harness_replay.journal.backwards import newest_first
from harness_replay.journal.state import load_state
from harness_replay.limits import MAX_SEQ
from harness_replay.web.conversation.exchanges import Conversation, Exchange
from harness_replay.web.conversation.media import Links, shortened
from harness_replay.web.runs import Started, find_start
from harness_replay.web.service import Service

_EVENTS_PER_PAUSE = 256


def _is_public(event_type: str, loop_id: str | None, topic: str | None) -> bool:
    return topic is None


async def _backwards(harness: Harness, session_id: str) -> AsyncGenerator[Delivery, None]:
    tip = await harness.store.tip(session_id)
    async with aclosing(newest_first(journals_of(harness), session_id, tip, _is_public)) as events:
        async for delivery in events:
            yield shortened(delivery)


class _Starts:
    """Takes events, newest first, and knows whether each turn among them has had its start."""

    def __init__(self, queued: Iterable[str]) -> None:
        self.lacking = set(queued)
        self._retracted: set[str] = set()

    def messages_begun(self, event: Event) -> int:
        """At least how many messages of a chat begin with this event."""
        if isinstance(event, ev.MessagesRetracted):
            self._retracted.update(event.event_ids)
        if isinstance(event, ev.TurnStarted):
            self.lacking.discard(event.turn_id or "")
            self.lacking.update(filter(None, (event.retry_of, event.parent_turn_id)))
            if not (event.retry_of or event.parent_turn_id or event.event_id in self._retracted):
                return 1 + (event.message is not None)
        elif isinstance(event, ev.TurnQueued):
            self.lacking.discard(event.turn_id or "")
            self.lacking.update(filter(None, (event.retry_of,)))
        elif event.turn_id is not None:
            self.lacking.add(event.turn_id)
        elif isinstance(event, ev.StepDone) and event.event_id not in self._retracted:
            return any(message.role == "user" for message in event.messages)
        return 0


async def _read_back(
    harness: Harness, session_id: str, is_enough: Callable[[Delivery, int], bool]
) -> list[Delivery]:
    """From the tip, as a retraction or a retry may lie anywhere after what it changes."""
    state = await load_state(journals_of(harness), session_id)
    starts, deliveries, enough = _Starts(state.queue), [], False
    async with aclosing(_backwards(harness, session_id)) as events:
        async for delivery in events:
            deliveries.append(delivery)
            enough |= is_enough(delivery, starts.messages_begun(delivery.event))
            if enough and not starts.lacking:
                break
    return deliveries[::-1]


class Chat:
    """One session, as one request reads it. Each `read_` but `read_on` begins a new fold."""

    def __init__(self, service: Service, request: Request, session_id: str) -> None:
        self.service = service
        self.request = request
        self.session_id = session_id
        self.links = Links.for_request(request, session_id)
        self.conversation = Conversation(self.links)

    async def read_last(self, count: int, before: int = MAX_SEQ) -> list[Exchange]:
        """Oldest first. They hold more than `count` messages, unless they are all there are."""

        def is_enough(found: Delivery, begun: int) -> bool:
            nonlocal count
            count -= begun if (found.seq or 0) < before else 0
            return count < 0

        return [exchange for exchange in await self._read(is_enough) if exchange.position < before]

    async def read_since(self, seq: int) -> list[Exchange]:
        shown = await self._read(lambda found, _: (found.seq or 0) <= seq)
        return [exchange for exchange in shown if exchange.position >= seq]

    async def find(self, turn_id: str) -> Started | None:
        return await find_start(self.service.harness, self.session_id, turn_id)

    async def open_turn_ids(self) -> list[str]:
        """The main loop's first, and last those that wait in the queue."""
        state = await load_state(journals_of(self.service.harness), self.session_id)
        turns = sorted(state.roots(), key=lambda turn: turn.loop_id != ev.MAIN_LOOP)
        return [*(turn.id for turn in turns), *state.queue]

    async def read_turn(self, turn_id: str) -> Exchange | None:
        if (sent := await self.find(turn_id)) is None:
            return None
        await self.read_since(sent.seq)
        return self.conversation.exchange_of(turn_id)

    async def read_open_turn(self) -> Exchange | None:
        if (turn_id := next(iter(await self.open_turn_ids()), None)) is None:
            return None
        await self._read(lambda found, _: found.event.turn_id == turn_id)
        return self.conversation.exchange_of(turn_id)

    async def read_on(self) -> None:
        """Add what has been stored since."""
        history = self.service.harness.history(self.session_id, self.conversation.last_seq)
        async with history as cursor:
            async for delivery in cursor:
                self.conversation.apply(delivery)

    async def revision_before(self, exchange: Exchange) -> int:
        earlier = await Chat(self.service, self.request, self.session_id).read_last(
            1, exchange.position
        )
        return earlier[-1].revision if earlier else 0

    async def _read(self, is_enough: Callable[[Delivery, int], bool]) -> list[Exchange]:
        deliveries = await _read_back(self.service.harness, self.session_id, is_enough)
        self.conversation = Conversation(self.links)
        for count, delivery in enumerate(deliveries, 1):
            self.conversation.apply(delivery)
            if count % _EVENTS_PER_PAUSE == 0:
                await asyncio.sleep(0)
        return self.conversation.shown()
