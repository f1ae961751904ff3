"""A whole session, held in memory for tests to look at."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO, Literal, Self

from harness_replay._ids import Id, checked_seq, session_id_text
from harness_replay._tasks import Opening
from harness_replay.events.base import Delivery, Event
from harness_replay.events.transcript import Transcript
from harness_replay.events.types import Gate
from harness_replay.harness import Harness, connect, journals_of
from harness_replay.journal.records import EventRecord, StoredRecord
from harness_replay.limits import Limits
from harness_replay.operations import import_session
from harness_replay.operations.source import native_backend, not_found
from harness_replay.testing.accepting import export_with_requests
from harness_replay.testing.differences import Comparer, Difference, Normalize
from harness_replay.testing.playback import Playback, start_player
from harness_replay.testing.recorded import Contents
from harness_replay.testing.rerun import Agent, Rerun, RerunResult
from harness_replay.testing.script import script_of


class Recording:
    """Make one with `load` or `capture`. It needs no closing, and belongs to no event loop."""

    def __init__(self, session_id: str, records: list[StoredRecord], source: Harness) -> None:
        self.session_id = session_id
        self.last_seq = len(records)
        self.deliveries: Sequence[Delivery] = tuple(
            Delivery(stored.record.event, stored.seq)
            for stored in records
            if isinstance(stored.record, EventRecord) and stored.record.event.visibility == "public"
        )
        self._records = records
        journals = journals_of(source)
        self._contents = Contents(session_id, records, journals.registry.classes, journals.limits)

    @classmethod
    async def load(
        cls,
        path: str | os.PathLike[str] | BinaryIO,
        *,
        events: Iterable[type[Event]] = (),
        unknown: Literal["raise", "keep"] = "raise",
        limits: Limits | None = None,
        session_id: Id | None = None,
    ) -> Self:
        """Read an export, under its own id or `session_id`. Cancelling this changes nothing."""
        async with connect("memory:", events=events, unknown=unknown, limits=limits) as harness:
            imported = await import_session(harness, path, session_id=session_id)
            return await cls.capture(harness, imported)

    @classmethod
    async def capture(cls, harness: Harness, session_id: Id) -> Self:
        """Read a session up to its tip. Cancelling this changes nothing."""
        session_id = session_id_text(session_id)
        native_backend(journals_of(harness))  # Go's records could not be played back.
        async with journals_of(harness).stored(session_id) as cursor:
            records = [stored async for stored in cursor]
        if not records:
            raise not_found(session_id)
        return cls(session_id, records, harness)

    def transcript(self, at_seq: int | None = None) -> Transcript:
        """A new transcript, as it was when `at_seq` was the last record. By default, at the end."""
        last = self.last_seq if at_seq is None else known_seq(self, at_seq, "at_seq")
        return Transcript(delivery for delivery in self.deliveries if (delivery.seq or 0) <= last)

    def open_gates(self, at_seq: int | None = None) -> list[Gate]:
        """The gates that were open then, whether or not their deadlines have passed since."""
        return list(self.transcript(at_seq).open_gates.values())

    def play(self, harness: Harness, *, tokens: bool = True) -> Opening[Playback]:
        """Start a new session with this one's id, to which `Playback.advance` adds its records."""
        journals_of(harness)  # Refuses anything but a harness.
        script = script_of(self._records, tokens=tokens)

        async def start() -> Playback:
            return Playback(await start_player(harness, self.session_id, script))

        return Opening(start)

    async def rerun(
        self,
        agent: Agent,
        *,
        ignore: Iterable[str] = (),
        mask: Iterable[str | re.Pattern[str]] = (),
        normalize: Normalize | None = None,
        run_tools: Iterable[str] = (),
        agent_name: str | None = None,
        all_differences: bool = False,
    ) -> RerunResult:
        """Await `agent(turn)` for each recorded turn, in memory, with no model and no tool.

        Replies, results, failures and answers come from the recording. A request, an argument or
        a question that differs from it, or a missing or an extra call, raises `DivergenceError`.

        `ignore` lists paths to leave out, in which `*` stands for any text. Text that a regular
        expression in `mask` matches is no difference, and nor are values that
        `normalize(path, value)` makes equal. The tools that `run_tools` names run for real, and
        their results are compared. With `agent_name`, only the turns that were sent to that name
        are run, and the others are their history. Cancelling this changes nothing.
        """
        comparer = Comparer(ignore, mask, normalize)
        rerun = Rerun(contents_of(self), agent, comparer, run_tools, agent_name)
        await rerun.run(all_differences=all_differences)
        if rerun.differences:
            raise rerun.error(rerun.differences if all_differences else rerun.differences[:1])
        return rerun.result

    async def accept_requests(
        self,
        agent: Agent,
        path: str | os.PathLike[str] | BinaryIO,
        *,
        ignore: Iterable[str] = (),
        mask: Iterable[str | re.Pattern[str]] = (),
        normalize: Normalize | None = None,
        run_tools: Iterable[str] = (),
        agent_name: str | None = None,
    ) -> list[Difference]:
        """`rerun`, and if only requests differ, export the session to `path` with the new ones.

        Gives the differences that it accepted; with none, nothing is written. Any other
        difference raises `DivergenceError`, since the recorded outcomes would no longer fit. If
        this is cancelled, a path keeps its old content or has all of the new.
        """
        contents = contents_of(self)
        rerun = Rerun(contents, agent, Comparer(ignore, mask, normalize), run_tools, agent_name)
        await rerun.run(all_differences=True)
        if others := [d for d in rerun.differences if not d.path.startswith("request")]:
            error = rerun.error(others)
            error.add_note("Only changed requests can be accepted. Record this session again.")
            raise error
        if rerun.differences:
            await export_with_requests(contents, rerun.new_requests, path)
        return rerun.differences


def contents_of(recording: Recording) -> Contents:
    return recording._contents  # noqa: SLF001


def known_seq(recording: Recording, seq: int, name: str) -> int:
    if checked_seq(seq, name) > recording.last_seq:
        raise ValueError(f"{name} is {seq}, but the recording ends at seq {recording.last_seq}")
    return seq
