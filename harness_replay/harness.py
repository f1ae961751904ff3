"""`connect`, the only code that picks a backend, and the harness that it gives."""

import asyncio
import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec import UNSET, UnsetType

from harness_replay import _tasks
from harness_replay._ids import (
    Id,
    check_type,
    checked_id,
    checked_limit,
    checked_seq,
    id_text,
    loop_to_read,
    new_id,
    optional_id,
    session_id_text,
)
from harness_replay._tasks import Opening
from harness_replay.adapter.stream import EventStream
from harness_replay.adapter.waiting import wait_for_turn
from harness_replay.adapter.watch import Watches
from harness_replay.errors import StoreClosedError
from harness_replay.events.base import Delivery, Event
from harness_replay.events.messages import Message
from harness_replay.events.open_turns import TurnStatus
from harness_replay.events.registry import registry_of
from harness_replay.events.transcript import Transcript
from harness_replay.events.turns import TranscriptTurn
from harness_replay.events.types import Gate, GateResolved
from harness_replay.journal.backend import Backend, Reader
from harness_replay.journal.cursor import EventCursor
from harness_replay.journal.history import read_latest, read_transcript
from harness_replay.journal.model_calls import ModelCall, ModelCallCursor, read_model_call
from harness_replay.journal.store import Journals, Store
from harness_replay.limits import MAX_SEQ, Limits
from harness_replay.live.hub import EventFilter
from harness_replay.session import listing, queue, updates
from harness_replay.session.answering import Answer, optional_text
from harness_replay.session.filters import Condition, Filters
from harness_replay.session.finder import Finder
from harness_replay.session.leases import Leases
from harness_replay.session.listing import ResumableTurn, SessionInfo
from harness_replay.session.passages import needle_of
from harness_replay.session.search import SearchHit, search_page
from harness_replay.session.session import Session

if TYPE_CHECKING:
    from asyncpg import Pool

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_POSTGRES_SCHEMES = ("postgresql", "postgres")
# As a path, one of these would make a directory that may be named after a password.
_MISWRITTEN_URL = re.compile(
    r"""\w://                               # a URL after a space, a quote or a prefix
    | \bpostgres(ql)?(\+\w+)?:/             # one that lost a slash, as Path() does to it
    | (^|[:/]/)[^/:]*:[^/]*@                # user:password@host
    | \bpassword\s*=
    | ^\W?(host|hostaddr|port|user|dbname)\s*=\s*\S+\s+\w+\s*=  # libpq's keywords
    """,
    re.IGNORECASE | re.VERBOSE,
)


def _optional_session(session_id: Id | None) -> str | None:
    return None if session_id is None else session_id_text(session_id)


class Harness:
    """An open store. Get it from `connect`.

    Cancelling a read loses nothing. Unless the harness is read-only, a read may refresh the store's
    caches, and watching a session whose writer has died recovers it, which adds records.
    """

    def __init__(self, journals: Journals) -> None:
        self._journals = journals
        self.store = Store(journals)
        self._finder = Finder(journals)
        self._leases = Leases(journals, self._finder.indexer.session_closed)
        self._watches = Watches(self._leases.router, self.store)
        self._closing: asyncio.Task[None] | None = None

    def session(self, session_id: Id, *, wait: float = 5.0) -> Opening[Session]:
        """Take the lease, waiting up to `wait` seconds; write a fence; recover.

        If cancelled, a lease that was taken is given back.
        """
        if not wait >= 0:
            raise ValueError("wait must be zero or more seconds")
        return Opening(partial(self._leases.open, session_id_text(session_id), wait))

    def history(self, session_id: Id, after: int = 0, *, loop_id: Id | None = None) -> EventCursor:
        """The public events after a seq, up to the tip at the time of the first read."""
        first = checked_seq(after, "after") + 1
        return self._journals.events(
            session_id_text(session_id), first, loop_id=loop_to_read(loop_id)
        )

    async def latest(
        self,
        session_id: Id,
        limit: int = 100,
        *,
        before: int | None = None,
        loop_id: Id | None = None,
    ) -> list[Delivery]:
        """The last public events before a seq, oldest first. A short page is the first one."""
        return await read_latest(
            self._journals,
            session_id_text(session_id),
            MAX_SEQ if before is None else checked_seq(before, "before"),
            checked_limit(limit),
            loop_to_read(loop_id),
        )

    async def transcript(self, session_id: Id, *, at_seq: int | None = None) -> Transcript:
        """The session's transcript, now or as it was when `at_seq` was its last record."""
        last = MAX_SEQ if at_seq is None else checked_seq(at_seq, "at_seq")
        return await read_transcript(self._journals, session_id_text(session_id), last)

    def model_calls(self, session_id: Id, after: int = 0) -> ModelCallCursor:
        """Every attempt to call a model after a seq, with its request. Use `async for`.

        This is an internal view: requests hold instructions and whatever tools returned.
        """
        first = checked_seq(after, "after") + 1
        return ModelCallCursor(self._journals, session_id_text(session_id), first)

    async def model_call(self, session_id: Id, seq: int) -> ModelCall | None:
        """The one of `model_calls` that has this seq, or None. It reads only what it needs."""
        return await read_model_call(
            self._journals, session_id_text(session_id), checked_seq(seq, "seq")
        )

    def watch(
        self, session_id: Id, after: int | None = 0, *, filter: EventFilter | None = None
    ) -> EventStream:
        """History after a seq, then live events, whoever writes. None starts at the tip."""
        after = None if after is None else checked_seq(after, "after")
        return self._watches.watch(session_id_text(session_id), after, filter)

    async def sessions(
        self,
        *,
        after: Id | None = None,
        limit: int = 100,
        order: Literal["id", "recent"] = "id",
        owner: Id | None = None,
        prefix: str | None = None,
        state: Condition | Collection[Condition] | None = None,
        last_turn: TurnStatus | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> list[SessionInfo]:
        """One page of sessions. For the next, pass the last one's id as `after`.

        A session must fit every filter that is given: its id begins with `prefix`, it is in
        `state` or in one of several, and it has each key of `metadata` with that value.
        """
        if order not in ("id", "recent"):
            raise ValueError("order must be 'id' or 'recent'")
        filters = Filters.checked(owner, prefix, state, last_turn, metadata)
        return await self._finder.page(
            filters, _optional_session(after), checked_limit(limit), order == "recent"
        )

    async def search(
        self,
        query: str,
        *,
        after: SearchHit | None = None,
        limit: int = 100,
        owner: Id | None = None,
        prefix: str | None = None,
        state: Condition | Collection[Condition] | None = None,
        last_turn: TurnStatus | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> list[SearchHit]:
        """One page of the ids, titles and public events that hold some text, in any script.

        The query is plain text, found anywhere, whatever its case and spacing. The filters are
        those of `sessions`. The last written session comes first. For the next page, pass the
        last hit as `after`.
        """
        check_type(after, SearchHit, "after")
        filters = Filters.checked(owner, prefix, state, last_turn, metadata)
        return await search_page(
            self._finder, needle_of(query), filters, after, checked_limit(limit)
        )

    async def update_session(
        self,
        session_id: Id,
        *,
        title: str | UnsetType | None = UNSET,
        owner: str | UnsetType | None = UNSET,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Set a session's title, owner or metadata, from any process. It may be a new session.

        What you leave out stays, and `metadata` is merged key by key. None clears the title, the
        owner or a key. Whoever may read the session sees all three. Returns once the change is
        in the journal. If cancelled, it may still be stored.
        """
        session = session_id_text(session_id)
        update = updates.checked_update(self._journals, session, title, owner, metadata)
        await self._leases.update(session, update)

    async def session_info(self, session_id: Id) -> SessionInfo | None:
        """One session's line of the listing. None if it is unknown or deleted."""
        infos = await listing.describe(self._journals, [session_id_text(session_id)])
        return infos[0] if infos else None

    async def open_gates(
        self,
        session_id: Id | None = None,
        *,
        owner: Id | None = None,
        after: Id | None = None,
        limit: int | None = None,
    ) -> list[Gate]:
        """The gates that can be answered, in one session, in an owner's or in all.

        They come in the order of their sessions' ids. A page ends with the session that brings
        it to `limit` gates. For the next, pass the last gate's `session_id` as `after`.
        """
        return await self._finder.gate_page(
            _optional_session(session_id),
            Filters.checked(owner).owner,
            _optional_session(after),
            None if limit is None else checked_limit(limit),
        )

    async def resumable_turns(self, session_id: Id | None = None) -> list[ResumableTurn]:
        """The turns that wait for nothing but `Session.resume`."""
        return await listing.list_resumable(self._journals, _optional_session(session_id))

    async def send(
        self,
        session_id: Id,
        prompt: str | Message,
        *,
        turn_id: Id | None = None,
        by: str | None = None,
        context: Mapping[str, Any] | None = None,
        agent_name: str | None = None,
    ) -> str:
        """Queue a prompt for a `Worker`, from any process. Gives its turn's id once it is stored.

        A session's prompts run one at a time, in order. The agent reads `by`, which is public,
        and `context`, which is not, from its turn. Only a worker with that `agent_name` takes it.

        If cancelled, it may have been stored: repeat it under the same `turn_id`. A known id
        stores nothing, and raises `IdempotencyCollisionError` if its prompt was another.
        """
        session = session_id_text(session_id)
        turn = new_id() if turn_id is None else checked_id(turn_id, "a turn id")
        send = queue.prompt(self._journals, session, turn, prompt, by, context, agent_name)
        await self._leases.send(session, send)
        return turn

    async def wait(self, session_id: Id, turn_id: Id) -> TranscriptTurn:
        """The turn, once it has ended or one of its gates is open. It may run in any process.

        Bound the wait with `asyncio.timeout`; cancelling it changes nothing. Raises
        `TurnStateError` if the session has no such turn.
        """
        session = session_id_text(session_id)
        return await wait_for_turn(self._journals, self._watches, session, id_text(turn_id))

    async def retry(self, session_id: Id, turn_id: Id) -> str:
        """Queue a failed or interrupted turn again, and give the new turn's id.

        It has the same prompt, sender, context and keys, so stored replies, answers and tool
        results are used again. While an earlier retry is open, or if it ended well, this gives
        that one's id, so it is safe to repeat. Raises `TurnStateError` for any other turn.
        """
        session = session_id_text(session_id)
        _ = self._journals.backend  # A read-only harness refuses before it reads.
        send = await queue.retry(self._journals, session, id_text(turn_id))
        await self._leases.send(session, send)
        return send.turn_id

    async def answer(
        self,
        session_id: Id,
        gate_id: Id,
        action: str,
        *,
        text: str | None = None,
        by: str | None = None,
        answer_id: Id | None = None,
        arguments: Mapping[str, Any] | None = None,
        always: bool = False,
    ) -> GateResolved:
        """Answer a gate, from any process. Returns once the answer is in the journal.

        `text` is a note for the model, or the answer to a free question. With "approve",
        `arguments` changes those that the gate marks editable, and `always` approves every gate
        of the session with the same `remember_as`. Raises `InvalidAnswerError` for an answer
        that the gate does not take, and `GateNotOpenError` if another came first.

        If cancelled, it may have counted: repeat it under the same `answer_id`.
        """
        answer = Answer.checked(gate_id, action, text, by, answer_id, arguments, always)
        return await self._leases.answer(session_id_text(session_id), answer)

    async def stop_allowing(self, session_id: Id, name: str) -> bool:
        """Take back an "always allow", from any process, even while a turn runs.

        Later gates with this `remember_as` wait for a person again. False if there was nothing
        to take back. If cancelled, it may still happen.
        """
        check_type(name, str, "name")
        return await self._leases.stop_allowing(session_id_text(session_id), name)

    async def interrupt(
        self, session_id: Id, turn_id: Id | None = None, *, by: str | None = None
    ) -> bool:
        """End one open or queued turn, or all, from any process. False if there was none.

        Returns once the end is in the journal. If cancelled, it may still happen.
        """
        return await self._leases.interrupt(
            session_id_text(session_id), optional_id(turn_id), optional_text(by, "by")
        )

    async def aclose(self) -> None:
        """Close every session and the store. Safe to repeat. If cancelled, closing goes on."""
        if self._journals.inherited:  # After a fork, it is the parent's to close.
            return
        if self._closing is None:
            self._closing = _tasks.start(self._close())
        await _tasks.cleanup(self._closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _close(self) -> None:
        reader = self._journals.reader
        try:
            await self._finder.indexer.aclose()
            await self._leases.aclose()
            await self._watches.aclose(StoreClosedError("the harness is closed; connect again"))
        finally:
            self._journals.closed = True
            self._journals.shelf.forget()
            await reader.aclose()


def journals_of(harness: Harness) -> Journals:
    """For the rest of the package; no part of the public API."""
    if not isinstance(harness, Harness):
        raise TypeError(
            f"expected an open Harness, not {type(harness).__name__}; "
            "get one with `async with connect(...) as harness`"
        )
    return harness._journals


def leases_of(harness: Harness) -> Leases:
    return harness._leases


def finder_of(harness: Harness) -> Finder:
    return harness._finder


def watches_of(harness: Harness) -> Watches:
    return harness._watches


def connect(
    target: "str | os.PathLike[str] | Pool",
    *,
    events: Iterable[type[Event]] = (),
    unknown: Literal["raise", "keep"] = "raise",
    read_only: bool = False,
    limits: Limits | None = None,
    schema: str | None = None,
    listen_url: str | None = None,
    record_requests: bool = True,
) -> Opening[Harness]:
    """Open a directory, "memory:", "postgresql://…", an asyncpg pool or "looprig:PATH".

    `schema` and `listen_url` are for PostgreSQL. With `record_requests=False`, model calls are
    stored without what the model was sent. If cancelled, nothing is left open.
    """
    if unknown not in ("raise", "keep"):
        raise ValueError("unknown must be 'raise' or 'keep'")
    check_type(limits, Limits, "limits")
    check_type(record_requests, bool, "record_requests")
    check_type(schema, str, "schema")
    check_type(listen_url, str, "listen_url")
    registry, bounds = registry_of(events), limits or Limits()
    kind = _kind_of(target)
    if kind != "postgres" and (schema, listen_url) != (None, None):
        raise ValueError("schema and listen_url apply to PostgreSQL only")

    async def open_harness() -> Harness:
        reader: Reader
        backend: Backend | None = None
        if kind == "looprig":
            from harness_replay.backends.looprig import open_looprig

            reader = await open_looprig(str(target).removeprefix("looprig:"))
        elif kind == "memory":
            from harness_replay.backends.memory import MemoryBackend

            reader = backend = MemoryBackend()
        elif kind == "files" and isinstance(target, (str, os.PathLike)):
            from harness_replay.backends.files import open_files

            reader = backend = await open_files(os.fspath(target), read_only=read_only)
        else:
            from harness_replay.backends.postgres import open_postgres

            reader = backend = await open_postgres(
                target,  # type: ignore[arg-type]
                bounds,
                read_only=read_only,
                schema="harness_replay" if schema is None else schema,
                listen_url=listen_url,
            )
        writable = None if read_only else backend
        journals = Journals(
            reader,
            writable,
            registry,
            bounds,
            keep_unknown=unknown == "keep",
            record_requests=record_requests,
        )
        return Harness(journals)

    return Opening(lambda: _tasks.acquire(open_harness(), Harness.aclose))


def _kind_of(target: object) -> Literal["files", "memory", "looprig", "postgres"]:
    if isinstance(target, os.PathLike):
        _refuse_miswritten_url(os.fsdecode(target))
        return "files"
    if not isinstance(target, str):
        if hasattr(target, "acquire"):
            return "postgres"
        raise TypeError(f"a store is text, a path or an asyncpg pool, not {type(target).__name__}")
    if scheme := _SCHEME.match(target):
        if scheme[1].lower().partition("+")[0] in _POSTGRES_SCHEMES:
            return "postgres"
        # The rest of the target may hold a password.
        raise ValueError(
            f"{scheme[0]!r} is no kind of store; use a directory, 'memory:', "
            "'postgresql://…' or 'looprig:PATH'"
        )
    _refuse_miswritten_url(target.removeprefix("looprig:"))
    if not target or target == ":memory:" or (target.startswith("memory:") and target != "memory:"):
        raise ValueError(f"{target!r} names no store; use a directory, or 'memory:'")
    if target == "memory:":
        return "memory"
    return "looprig" if target.startswith("looprig:") else "files"


def _refuse_miswritten_url(path: str) -> None:
    if _MISWRITTEN_URL.search(path):
        raise ValueError(
            "the store looks like a database's address, not a directory (it is not shown, as it "
            "may hold a password); give it as text that starts with 'postgresql://', with no "
            "space, quote or prefix before that"
        )
