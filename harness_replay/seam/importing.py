"""A conversation that a framework stored by itself, as the turns of a new session."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from anyio.to_thread import run_sync

from harness_replay._ids import Id, new_id, session_id_text
from harness_replay.errors import InvalidEventError, InvalidExportError
from harness_replay.events import types as ev
from harness_replay.events.base import Event, now
from harness_replay.events.messages import Message, ToolCallBlock, ToolResultBlock
from harness_replay.harness import Harness, journals_of
from harness_replay.journal.backend import Entry
from harness_replay.journal.encoding import Encoder
from harness_replay.operations.sink import CHUNK_BYTES, new_session
from harness_replay.seam.notes import Note
from harness_replay.session import keys


class PastMessage(NamedTuple):
    """One message of an earlier conversation: what people see of it, and its exact form.

    One whose first `shown` message is the user's begins a turn. `at` is its time, if that is
    known; one with no time zone is taken as UTC. `name` says where it was found, for errors.
    """

    shown: Sequence[Message]
    note: Note
    at: datetime | None = None
    name: str = "a message"


async def import_turns(harness: Harness, session_id: Id, past: Iterable[PastMessage]) -> str:
    """Make a new session whose turns are those of an earlier conversation, and give its id.

    `past` is read in a thread, so it may block. Raises `InvalidExportError` if it is empty or a
    message cannot be stored. If this is cancelled or fails, the session is whole or absent.
    """
    journals, session_id = journals_of(harness), session_id_text(session_id)
    entries = _entries(Encoder(journals.registry, journals.limits, session_id), past)
    async with new_session(journals, session_id) as sink:
        if not (chunk := await sink.call(run_sync(_chunk, entries))):
            raise InvalidExportError("there are no messages to import")
        while chunk:
            for entry in chunk:
                await sink.add(entry)
            await sink.flush()
            chunk = await sink.call(run_sync(_chunk, entries))
    return session_id


def _chunk(entries: Iterator[Entry]) -> list[Entry]:
    chunk, size = [], 0
    while size < CHUNK_BYTES and (entry := next(entries, None)) is not None:
        chunk.append(entry)
        size += len(entry.body)
    return chunk


def _entries(encoder: Encoder, past: Iterable[PastMessage]) -> Iterator[Entry]:
    for name, batch in _batches(past):
        try:
            records = [encoder.record(event) for event in batch]
        except InvalidEventError as error:
            raise InvalidExportError(f"{name}: {error}. Nothing was imported") from error
        for record in records:
            yield Entry(record.kind, record.id, record.body, record is records[-1])


class _Turn:
    def __init__(self) -> None:
        self.id = new_id()
        self._unanswered: list[str] = []
        self._has_reply = False

    def add(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._has_reply |= message.role == "assistant"
            for block in message.blocks:
                if isinstance(block, ToolCallBlock):
                    self._unanswered.append(block.id)
                elif isinstance(block, ToolResultBlock) and block.tool_call_id in self._unanswered:
                    self._unanswered.remove(block.tool_call_id)

    def ending(self, at: datetime) -> list[Event]:
        header: dict[str, Any] = {"loop_id": ev.MAIN_LOOP, "turn_id": self.id, "created_at": at}
        if self._has_reply and not self._unanswered:
            return [ev.TurnDone(**header)]
        return [ev.TurnInterrupted(reason="abandoned", **header)]


def _in_utc(name: str, at: datetime) -> datetime:
    try:
        return at.replace(tzinfo=at.tzinfo or UTC).astimezone(UTC)
    except OverflowError:
        problem = f"its time {at} is out of range; correct it"
        raise InvalidExportError(f"{name}: {problem}. Nothing was imported") from None


def _batches(past: Iterable[PastMessage]) -> Iterator[tuple[str, list[Event]]]:
    turn, at, name = None, now(), ""
    for shown, note, given_at, name in past:
        begins = bool(shown) and shown[0].role == "user"
        batch: list[Event] = turn.ending(at) if begins and turn else []
        at = at if given_at is None else _in_utc(name, given_at)
        turn = _Turn() if begins else turn
        header: dict[str, Any] = {"loop_id": ev.MAIN_LOOP, "created_at": at}
        if turn is not None:
            header["turn_id"] = turn.id
            turn.add(shown)
        if begins and turn is not None:
            note.shown_by = keys.turn_started(turn.id)
            batch.append(ev.TurnStarted(event_id=note.shown_by, message=shown[0], **header))
        if rest := list(shown[begins:]):
            batch.append(ev.StepDone(messages=rest, **header))
            note.shown_by = note.shown_by if begins else batch[-1].event_id
        yield name, [*batch, note.event(**header)]
    if turn is not None:
        yield name, turn.ending(at)
