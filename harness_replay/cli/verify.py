"""`verify`: every record and blob of a session, or of a store."""

from collections.abc import Callable

import click

from harness_replay.cli.common import (
    error_fields,
    json_option,
    open_store,
    print_json,
    progress_bar,
    run_async,
    say,
)
from harness_replay.errors import ReplayError, ReplayReadError, SessionDeletedError
from harness_replay.harness import journals_of
from harness_replay.journal import catalog
from harness_replay.journal.cursor import slice_bytes, take_slice
from harness_replay.journal.store import Journals

# After this many in one session, the rest of it is left unchecked.
MAX_FAULTS = 100


@click.command()
@click.argument("store")
@click.argument("session", required=False)
@json_option
@run_async
async def verify(store: str, session: str | None, as_json: bool) -> None:
    """Check every record and blob, of one session or of all."""
    first_fault, damaged = None, 0
    async with open_store(store, session) as harness:
        journals = journals_of(harness)
        pages = catalog.size_pages(journals.reader, [session] if session else None)
        sizes = {session_id: size async for page in pages for session_id, size in page.items()}
        with progress_bar("Verifying", sum(sizes.values())) as advance:
            for session_id, size in sizes.items():
                check = _Check(journals, session_id, size, advance)
                try:
                    await check.run()
                except SessionDeletedError:  # Since it was listed.
                    if session is not None:
                        raise
                    continue
                check.report(as_json=as_json)
                if check.faults:
                    first_fault, damaged = first_fault or check.faults[0], damaged + 1
    if first_fault is not None:
        if as_json:
            raise first_fault
        raise click.ClickException(f"damage in {damaged:,} of {len(sizes):,} session(s)")
    if session is None and not as_json:
        say(f"{len(sizes):,} session(s), no damage")


class _Check:
    def __init__(
        self, journals: Journals, session_id: str, size: int, advance: Callable[[int], None]
    ) -> None:
        self._journals = journals
        self._session_id = session_id
        self._bytes_left = size
        self._advance = advance
        self._intact = 0
        self._complete = False
        self.faults: list[ReplayError] = []

    async def run(self) -> None:
        first = 1
        while not self._complete and len(self.faults) < MAX_FAULTS:
            try:
                await self._read_from(first)
                self._complete = True
            except ReplayError as fault:
                self.faults.append(fault)
                # A bad blob or body leaves the frames sound. Past a bad frame nothing is certain.
                if isinstance(fault, ReplayReadError) or fault.seq is None or fault.seq < first:
                    break
                first = fault.seq + 1
        self._advance(self._bytes_left)

    async def _read_from(self, first: int) -> None:
        async with self._journals.records(self._session_id, first) as cursor:
            while records := await take_slice(cursor):
                self._intact += len(records)
                done = min(slice_bytes(cursor), self._bytes_left)
                self._bytes_left -= done
                self._advance(done)

    def report(self, *, as_json: bool) -> None:
        if as_json:
            print_json(
                {
                    "session_id": self._session_id,
                    "ok": not self.faults,
                    "records": self._intact,
                    "complete": self._complete,
                    "faults": [error_fields(fault) for fault in self.faults],
                }
            )
            return
        verdict = "DAMAGED" if self.faults else "ok"
        rest = "" if self._complete else "; nothing after the last fault was checked"
        say(f"{verdict:<7}  {self._session_id}  {self._intact:,} intact record(s){rest}")
        for fields in map(error_fields, self.faults):
            say(f"         {fields['error']}: {fields['message']}")
