"""The SDK's `Session` protocol on a journal."""

import json
from typing import Any

from agents import SessionSettings, TResponseInputItem

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.integrations.openai_agents.history import (
    Entry,
    History,
    RemovedNote,
    one_by_one,
)
from harness_replay.session.session import Session


def latest(entries: list[Entry], limit: int | None) -> list[TResponseInputItem]:
    """As in SQLite, a negative limit is no limit."""
    start = 0 if limit is None or limit < 0 else max(0, len(entries) - limit)
    return [json.loads(entry.text) for entry in entries[start:]]


class JournalSession:
    """Takes the place of `SQLiteSession`. Damage raises a `ReplayError`; nothing is skipped.

    A change that is cancelled is made in full or not at all.
    """

    def __init__(
        self, session: Session, *, session_settings: SessionSettings | dict[str, Any] | None = None
    ) -> None:
        if not isinstance(session, Session):
            raise TypeError(
                f"JournalSession takes an open session, not {type(session).__name__}; "
                "get one with `async with harness.session(id) as session`"
            )
        self.session_id = session.id
        self.session_settings: SessionSettings | None = SessionSettings().resolve(session_settings)
        self._session = session
        self._stored = History(session._control, ev.MAIN_LOOP)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The last `limit` items, oldest first."""
        self._stored.control.check_open()
        await self._stored.catch_up()
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        return latest(self._stored.entries, limit)

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Store the items, all or none."""
        control, events = self._stored.control, one_by_one(items, ev.MAIN_LOOP)
        control.check_open()
        if events:
            await control.in_order(lambda: control.commit(events))

    async def pop_item(self) -> TResponseInputItem | None:
        """Retract the last item and give it. The journal keeps its record."""
        return await self._stored.control.in_order(self._pop)

    async def clear_session(self) -> None:
        """Retract every item. The journal keeps their records."""
        await self._stored.control.in_order(self._clear)

    async def _pop(self) -> TResponseInputItem | None:
        await self._stored.catch_up()
        entries = self._stored.entries
        if not entries:
            return None
        last, start = entries[-1], len(entries) - 1
        while start and last.shown_by is not None and entries[start - 1].shown_by == last.shown_by:
            start -= 1
        # A step is retracted whole, so the rest of it is shown anew.
        *kept, popped = latest(entries[start:], None)
        again = one_by_one(kept, ev.MAIN_LOOP, last.turn_id)
        await self._stored.control.commit([*_removal(entries[start:]), *again])
        return popped

    async def _clear(self) -> None:
        await self._stored.catch_up()
        if self._stored.entries:
            await self._stored.control.commit(_removal(self._stored.entries))


def _removal(entries: list[Entry]) -> list[Event]:
    note = RemovedNote(count=len(entries)).event(loop_id=ev.MAIN_LOOP)
    shown = list(dict.fromkeys(entry.shown_by for entry in entries if entry.shown_by))
    # Even an empty one: the retraction that follows the note is known by that to be ours.
    return [note, ev.MessagesRetracted(loop_id=ev.MAIN_LOOP, event_ids=shown)]
