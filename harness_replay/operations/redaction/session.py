"""Writing a session anew without a text, and putting that in the old journal's place."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import msgspec

from harness_replay import _tasks
from harness_replay._ids import Id, session_id_text
from harness_replay.errors import InvalidEventError, LeaseHeldError
from harness_replay.events.types import REDACTED
from harness_replay.harness import Harness, journals_of, leases_of
from harness_replay.journal.backend import Backend, Entry, Envelope, Staging
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.encoding import CODEC_ERRORS, mend_text
from harness_replay.journal.records import StoredRecord
from harness_replay.journal.store import Journals
from harness_replay.operations.arguments import check_callbacks, check_wait
from harness_replay.operations.progress import Meter, Progress
from harness_replay.operations.redaction.records import RecordRedactor
from harness_replay.operations.sink import Sink, save_checkpoint
from harness_replay.operations.source import entry_of, existing_head, read_stored, whole_snapshot

MAX_TEXT_CHARS = 16_384


class RedactReport(msgspec.Struct, frozen=True, kw_only=True):
    """`changed` has the seqs of the records in which the text was replaced.

    `kept` has those of the records that still hold it, because there it is part of an id, or of a
    word of the format such as a field's name. Only deleting the session removes those.
    """

    session_id: str
    changed: list[int]
    kept: list[int]


async def redact_session(
    harness: Harness,
    session_id: Id,
    text: str,
    *,
    wait: float = 5.0,
    progress: Progress | None = None,
) -> RedactReport:
    """Replace `text` with "[redacted]" in all that is stored for a session, for good.

    Escaped and base64 forms are found too; case counts. The id, the seqs and open gates stay,
    watchers go on, and a paused turn can be resumed. It needs the lease, and raises
    `LeaseHeldError` after `wait` seconds. If this is cancelled or killed, readers see the session
    wholly redacted or untouched, and the next harness that connects to write frees what is left.
    """
    session_id, journals = session_id_text(session_id), journals_of(harness)
    check_text(text)
    check_wait(wait)
    check_callbacks(progress)
    await existing_head(journals.backend, session_id)
    # Not the default executor: the application's threads may fill it, waiting for us.
    thread = ThreadPoolExecutor(1, thread_name_prefix="harness-replay-redact")
    try:
        redactor = await asyncio.wrap_future(thread.submit(RecordRedactor, mend_text(text)))
        sink = Sink(journals, await _begin(journals.backend, session_id, wait))
        try:
            changed = await _write(journals, session_id, redactor, sink, thread, progress)
            await sink.call(_commit(journals.backend, session_id, redactor, sink.target))
        finally:
            journals.shelf.forget(session_id)
            await sink.close(sink.target.discard)
            leases_of(harness).notices.post(session_id)  # A worker may have found it held.
    finally:
        thread.shutdown(wait=False)
    await save_checkpoint(journals, session_id)
    return RedactReport(session_id=session_id, changed=changed, kept=redactor.kept)


def check_text(text: object) -> None:
    """No message shows the text."""
    if not isinstance(text, str):
        raise TypeError(f"the text to redact must be a str, not {type(text).__name__}")
    if not text.strip() or len(text) > MAX_TEXT_CHARS:
        raise ValueError(
            f"the text to redact must have 1 to {MAX_TEXT_CHARS:,} characters, and more than "
            "spaces; redact a longer one line by line"
        )
    if text in f"{REDACTED}…" or not text.strip("*"):
        raise ValueError(f"the text is part of the mark {REDACTED}; give more of it")


async def _begin(backend: Backend, session_id: str, wait: float) -> Staging:
    async def undo(staging: Staging | None) -> None:
        if staging is not None:
            await staging.discard()

    pauses = _tasks.pauses(wait)
    while (staging := await _tasks.acquire(backend.rewrite(session_id), undo)) is None:
        if (pause := next(pauses, None)) is None:
            raise LeaseHeldError(
                f"session {session_id!r} is being written, so nothing was redacted; wait for its "
                "turn to end or interrupt it, close the session, and try again",
                session_id=session_id,
            )
        await asyncio.sleep(pause)
    return staging


async def _write(
    journals: Journals,
    session_id: str,
    redactor: RecordRedactor,
    sink: Sink[Staging],
    thread: ThreadPoolExecutor,
    progress: Progress | None,
) -> list[int]:
    def redacted(records: list[StoredRecord]) -> list[Entry]:
        return [_checked(journals, session_id, old, redactor.body_of(old)) for old in records]

    snapshot = await whole_snapshot(journals.reader, session_id)
    changed, meter = [], Meter(progress, snapshot.tip)
    async with read_stored(journals.reader, session_id, snapshot, 1, snapshot.tip) as cursor:
        while records := await take_slice(cursor):
            entries = await asyncio.wrap_future(thread.submit(redacted, records))
            for old, entry in zip(records, entries, strict=True):
                if entry.body != old.body:
                    changed.append(old.seq)
                await sink.add(entry)
                meter.advance()
            if sink.is_full:
                await sink.flush()
    await sink.flush()
    meter.finish()
    return changed


def _checked(journals: Journals, session_id: str, old: StoredRecord, body: bytes) -> Entry:
    if body != old.body:
        try:
            envelope = Envelope(old.kind, old.id, body)
            journals.reader.dialect.record(envelope, journals.registry, keep_unknown=True)
        except CODEC_ERRORS:
            raise InvalidEventError(
                f"the {old.type} at seq {old.seq} of session {session_id!r} holds the text in a "
                f"field that cannot take {REDACTED}, so nothing was redacted; give more of the "
                "text, or delete the session",
                session_id=session_id,
                seq=old.seq,
            ) from None
    return msgspec.structs.replace(entry_of(old), body=body)


async def _commit(
    backend: Backend, session_id: str, redactor: RecordRedactor, staging: Staging
) -> None:
    for request_id, request in (await backend.inbox(session_id)).items():
        if (redacted := redactor.request(request)) != request:
            await backend.post(session_id, request_id, redacted)
    await staging.commit()
