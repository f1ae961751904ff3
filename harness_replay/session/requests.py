"""Choosing how a model's request is stored: against which earlier one, and referring to what."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import aclosing
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from harness_replay._tasks import log
from harness_replay.errors import InvalidEventError, ReplayError, is_transient
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.model_calls import MODEL_CALL_TOPIC
from harness_replay.events.request_diff import (
    Reference,
    difference,
    encode,
    held_values,
    parts_of,
    value_at,
)
from harness_replay.journal.backwards import newest_first
from harness_replay.journal.credentials import without_credentials
from harness_replay.journal.encoding import CODEC_ERRORS, Encoder, nests_deeper
from harness_replay.journal.model_calls import Rebuilt, RequestReader, stored_requests
from harness_replay.journal.records import EventRecord, RecordDelivery
from harness_replay.journal.shelf import stored_size
from harness_replay.journal.store import Journals
from harness_replay.limits import KIB, MIB

MAX_REQUEST_BYTES = 1024 * MIB
# How many earlier requests are tried as the base: of the same loop, and of any.
_BASES_IN_LOOP = 16
_BASES_ELSEWHERE = 4
_KEPT_LOOPS = 1024
# No further base is tried after one that leaves so little.
_SMALL_BYTES = 512
# A chain is begun again once it outweighs a new beginning so many times.
_CHAIN_FACTOR = 4
_MIN_CHAIN_LINKS = 16
# What a link weighs beside its difference: a new writer reads its note and the records around it.
_LINK_BYTES = 256
_PARTS_OF_AN_EVENT = 4096
_KEPT_PARTS = 16_384
_MAX_EVENTS_LOOKED_BACK = 8192
# What a note takes beside its request: an error's text at most, and two levels of nesting.
_NOTE_BYTES = 64 * KIB
_NOTE_LEVELS = 2


class StoredRequest(NamedTuple):
    """The fields of a `ModelCallNote`."""

    request: Any = msgspec.UNSET
    base: Reference | None = None


def request_json(journals: Journals, session_id: str, request: object) -> bytes:
    """A request as it is recorded. Raises `InvalidEventError` if it cannot be."""
    # A request holds a whole history, so the limit of a record is for its difference.
    whole = max(MAX_REQUEST_BYTES, journals.limits.record_bytes)
    limits = msgspec.structs.replace(journals.limits, record_bytes=whole)
    return without_credentials(Encoder(journals.registry, limits, session_id).result(request))


class _HeldValues:
    """Finds a value in the events that the reader has in memory."""

    def __init__(self, reader: RequestReader) -> None:
        self._events = reader.events
        self._indexed: set[Reference] = set()
        self._places: dict[int, tuple[Reference, tuple[int, ...]]] = {}

    def refresh(self) -> None:
        if max(len(self._places), len(self._indexed)) > _KEPT_PARTS:
            recent = set(islice(reversed(self._events), 64))
            self._indexed, self._places = self._events.keys() - recent, {}
        for source in sorted(self._events.keys() - self._indexed):
            self._indexed.add(source)
            parts = parts_of(held_values(self._events[source]))
            for path, body in islice(parts, _PARTS_OF_AN_EVENT):
                self._places[hash(body)] = source, path

    def find(self, body: bytes) -> Sequence[int] | None:
        source, path = self._places.get(hash(body), (None, ()))
        if source is None or (event := self._events.get(source)) is None:
            return None
        return (*source, *path) if encode(value_at(held_values(event), path)) == body else None


class RequestLog:
    """One writer's knowledge of the requests so far. It reads nothing until it is first used."""

    def __init__(
        self,
        journals: Journals,
        session_id: str,
        seq: int,
        reader: RequestReader | None = None,
    ) -> None:
        """A `reader` is for records that are in no store yet, and that all go to `committed`."""
        self._journals = journals
        self._session_id = session_id
        self._seq = seq
        self._reader = reader or stored_requests(journals, session_id)
        self._held = _HeldValues(self._reader)
        # The notes that hold a request, oldest first.
        self._in_loop: dict[str | None, deque[Reference]] = {}
        self._anywhere: deque[Reference] = deque(maxlen=_BASES_ELSEWHERE)
        # Loops whose earlier calls have been looked for.
        self._known_loops: set[str | None] = set()
        self._following = reader is not None
        self._looking_back = asyncio.Lock()
        self._sizes: dict[Reference, int] = {}
        self._request_bytes = 0

    def committed(self, records: Sequence[RecordDelivery]) -> None:
        self._seq = records[-1].seq
        if self._following:
            for record, seq in records:
                if type(record) is EventRecord:
                    self._add(record.event, seq)

    def size(self) -> int:
        """The stored size of the events in memory, and of a request: the others share its parts."""
        sizes, events = self._sizes, self._reader.events
        self._sizes = {at: sizes.get(at) or stored_size(event) for at, event in events.items()}
        return sum(self._sizes.values()) + self._request_bytes

    async def stored(self, request: object, loop_id: str | None) -> StoredRequest:
        """How to store a request. Cancelling this changes nothing."""
        body = request_json(self._journals, self._session_id, request)
        self._request_bytes = max(self._request_bytes, len(body))
        stored = await self._difference(body, loop_id)
        limits = self._journals.limits
        room = max(limits.record_bytes - _NOTE_BYTES, limits.record_bytes // 2)
        levels = limits.nesting_levels - _NOTE_LEVELS
        if len(stored.request) <= room and not nests_deeper(bytes(stored.request), levels):
            return stored
        log.warning(
            "session %r: a model call is stored without its request, which is too large or too "
            "deep for a record; raise Limits.record_bytes or Limits.nesting_levels",
            self._session_id,
        )
        return StoredRequest()

    async def _difference(self, body: bytes, loop_id: str | None) -> StoredRequest:
        try:
            async with self._looking_back:
                if loop_id not in self._known_loops:
                    await self._look_back(loop_id)
                    self._known_loops.add(loop_id)
            return await self._smallest(body, loop_id)
        except ReplayError as error:
            if is_transient(error):
                raise
            # Damage further back costs bytes, and must not cost the turn.
            self._known_loops.add(loop_id)
            self._in_loop.clear()
            self._anywhere.clear()
            return self._against(body, None, None)

    async def _smallest(self, body: bytes, loop_id: str | None) -> StoredRequest:
        best: tuple[StoredRequest, Rebuilt] | None = None
        bases = [*reversed(self._in_loop.get(loop_id, ())), *reversed(self._anywhere)]
        for at in dict.fromkeys(bases):
            base = await self._reader.request(at)
            stored = self._against(body, at, base)
            if best is None or len(stored.request) < len(best[0].request):
                best = stored, base
            if len(stored.request) <= _SMALL_BYTES:
                break
        if best is None:
            return self._against(body, None, None)
        stored, base = best
        if base.links >= _MIN_CHAIN_LINKS and base.links.bit_count() == 1:
            restart = await self._restart(body, base.root)
            if base.chain_bytes + _LINK_BYTES * base.links > _CHAIN_FACTOR * len(restart.request):
                return restart
        return stored

    async def _restart(self, body: bytes, root: Reference) -> StoredRequest:
        """A short chain is quick for the next writer to read. Its root has the tools already."""
        on_root = self._against(body, root, await self._reader.request(root))
        whole = self._against(body, None, None)
        return on_root if 2 * len(on_root.request) < len(whole.request) else whole

    def _against(self, body: bytes, at: Reference | None, base: Rebuilt | None) -> StoredRequest:
        self._held.refresh()
        try:
            changes = difference(body, base and encode(base.value), self._held.find)
        except CODEC_ERRORS as error:
            raise InvalidEventError(
                f"the request was refused: {error}; use values that JSON can hold",
                session_id=self._session_id,
            ) from error
        return StoredRequest(msgspec.Raw(encode(changes)), at)

    async def _look_back(self, loop_id: str | None) -> None:
        """To the loop's last few requests or its start, and a few requests of any loop."""
        is_first, self._following = not self._following, True
        found: list[tuple[Event, int]] = []
        in_loop = anywhere = seen = 0
        began = False
        backwards = newest_first(self._journals, self._session_id, self._seq, _is_needed)
        async with aclosing(backwards):
            async for event, seq in backwards:
                if is_request := _holds_request(event):
                    anywhere += 1
                    in_loop += event.loop_id == loop_id
                if is_request or len(found) < _KEPT_LOOPS:
                    found.append((event, seq or 0))
                began |= _begins_subagent(event, loop_id) and not self._may_be_reused(event)
                seen += 1
                enough = (began or in_loop) and (anywhere >= _BASES_IN_LOOP or not is_first)
                if enough or seen == _MAX_EVENTS_LOOKED_BACK:
                    break
        for event, seq in reversed(found):
            self._add(event, seq)

    @staticmethod
    def _may_be_reused(start: Event) -> bool:
        """A sub-agent's loop is named after its turn, unless the application chose a name."""
        return start.loop_id != start.turn_id

    def _add(self, event: Event, seq: int) -> None:
        self._reader.add(event, seq)
        if not _holds_request(event):
            return
        note = Reference.to(event, seq)
        notes = self._in_loop.pop(event.loop_id, None) or deque(maxlen=_BASES_IN_LOOP)
        self._in_loop[event.loop_id] = notes
        for recent in (notes, self._anywhere):
            _insert(recent, note)
        if len(self._in_loop) > _KEPT_LOOPS:
            oldest = next(iter(self._in_loop))
            del self._in_loop[oldest]
            self._known_loops.discard(oldest)


def _insert(notes: deque[Reference], note: Reference) -> None:
    """A look back finds older notes than those that were committed meanwhile."""
    in_order = sorted({*notes, note})
    notes.clear()
    notes.extend(in_order)


def _is_needed(event_type: str, loop_id: str | None, topic: str | None) -> bool:
    return topic is not None or event_type in ("TurnStarted", "StepDone")


def _holds_request(event: Any) -> bool:
    is_call = type(event) is ev.InternalNote and event.topic == MODEL_CALL_TOPIC
    return is_call and isinstance(event.data, dict) and "request" in event.data


def _begins_subagent(event: Event, loop_id: str | None) -> bool:
    return type(event) is ev.TurnStarted and event.loop_id == loop_id
