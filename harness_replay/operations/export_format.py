"""The lines of an export. No I/O.

A header, the records in order, and a last line that counts them. There are no checksums: the file
is meant to survive editors, formatters and deliberate redaction.
"""

from typing import NamedTuple

import msgspec

from harness_replay._ids import session_id_text
from harness_replay.errors import InvalidExportError
from harness_replay.events.base import UnknownEvent
from harness_replay.journal.backend import Entry, Envelope
from harness_replay.journal.dialect import NATIVE, PRIVATE_KINDS
from harness_replay.journal.encoding import CODEC_ERRORS, nests_deeper
from harness_replay.journal.records import EventRecord, Record
from harness_replay.journal.store import Journals
from harness_replay.limits import MAX_ID_CHARS
from harness_replay.operations.renaming import sessions_named_in

FORMAT = "harness-replay-export"
VERSION = 1

_NOTICE = "This file holds private payloads and internal events."
_MAX_PROBLEM_CHARS = 400


def fault_at(line: int, problem: object) -> InvalidExportError:
    text = str(problem)  # It may quote the line.
    text = text if len(text) <= _MAX_PROBLEM_CHARS else f"{text[:_MAX_PROBLEM_CHARS]}…"
    return InvalidExportError(f"line {line}: {text}. Nothing was imported", line=line)


def header_line(session_id: str) -> bytes:
    header = {"format": FORMAT, "version": VERSION, "session": session_id, "notice": _NOTICE}
    return msgspec.json.encode(header) + b"\n"


def last_line(records: int) -> bytes:
    return b'{"records":%d}\n' % records


class _Header(msgspec.Struct):
    format: object = None
    version: object = None
    session: object = None


class _Line(msgspec.Struct):
    """A record, or the last line."""

    seq: int | None = None
    kind: str | None = None
    id: str | None = None
    body: msgspec.Raw = msgspec.Raw()
    end: bool = False
    records: int | None = None


class Parsed(NamedTuple):
    line: int
    entry: Entry
    record: Record


_line_decoder = msgspec.json.Decoder(_Line)


class Parser:
    """Takes the lines of one file in order, and refuses what the store could not replay."""

    def __init__(self, journals: Journals) -> None:
        self._journals = journals
        self._records = 0
        self._in_batch = False
        self._ended = False
        self.session_id = ""

    def parse(self, number: int, line: bytes) -> Parsed | None:
        try:
            if self._ended:
                raise ValueError("the export has ended already; a file holds one session")
            if not self.session_id:
                self.session_id = _session_in(line)
                return None
            fields = _line_decoder.decode(line)
            if fields.records is not None and fields.seq is None:
                self._end(fields.records)
                return None
            return Parsed(number, *self._record(fields))
        except RecursionError:
            levels = self._journals.limits.nesting_levels
            problem = f"it nests deeper than {levels} levels; see Limits.nesting_levels"
        except msgspec.ValidationError as error:
            problem = f"it could not be replayed ({error}); correct that field"
        except msgspec.DecodeError as error:
            problem = (
                f"it is not one whole JSON object ({error}); "
                "keep each object on one line, or export again if the file was cut short"
            )
        except CODEC_ERRORS as error:
            problem = str(error)
        raise fault_at(number, problem)

    def finish(self, last_number: int) -> None:
        if not self.session_id:
            raise fault_at(1, "the file is empty; export the session again")
        if not self._ended:
            raise fault_at(
                last_number,
                f"the file stops after seq {self._records}, without the line that counts its "
                "records, so it was cut short; export the session again",
            )

    def _end(self, records: int) -> None:
        if records != self._records:
            raise ValueError(
                f"it counts {records} records, but the file has {self._records}; "
                "put back the lost lines, or export again"
            )
        if self._in_batch:
            raise ValueError('the last record lacks "end": true, so its batch is not whole')
        self._ended = True

    def _record(self, fields: _Line) -> tuple[Entry, Record]:
        if fields.seq is None or fields.kind is None or fields.id is None or not fields.body:
            raise ValueError('a record needs "seq", "kind", "id" and "body"')
        if fields.seq != self._records + 1:
            raise ValueError(
                f"it has seq {fields.seq} where {self._records + 1} is due; "
                "a line is missing, repeated or out of order"
            )
        if fields.kind != "event" and fields.kind not in PRIVATE_KINDS:
            raise ValueError(f"{fields.kind!r} is no kind of record that an export holds")
        if not 1 <= len(fields.id) <= MAX_ID_CHARS:
            raise ValueError(f"its id must have 1 to {MAX_ID_CHARS} characters")
        body = self._checked_body(fields.body)
        journals = self._journals
        record = NATIVE.record(
            Envelope(fields.kind, fields.id, body),
            journals.registry,
            keep_unknown=journals.keep_unknown,
        )
        self._check(fields.id, record)
        self._records, self._in_batch = fields.seq, not fields.end
        return Entry(fields.kind, fields.id, body, fields.end), record

    def _checked_body(self, raw: msgspec.Raw) -> bytes:
        limits = self._journals.limits
        body = msgspec.json.format(bytes(raw), indent=-1)
        if len(body) > limits.record_bytes and b"\\u" in body:  # A formatter's escapes.
            body = msgspec.json.encode(msgspec.json.decode(body))
        if len(body) > limits.record_bytes:
            raise ValueError(
                f"it takes {len(body)} bytes and the limit is {limits.record_bytes}; "
                "see Limits.record_bytes"
            )
        # As a reader that lacks the event's class decodes it: whole, unknown fields too.
        msgspec.json.decode(body, type=dict)
        if nests_deeper(body, limits.nesting_levels):
            raise RecursionError
        return body

    def _check(self, record_id: str, record: Record) -> None:
        if record.id != record_id:
            raise ValueError(f"its id is {record_id!r} but its body's is {record.id!r}")
        event = record.event if isinstance(record, EventRecord) else None
        if isinstance(event, UnknownEvent) and "." not in event.tag:
            raise ValueError(
                f"{event.tag!r} is no event type of this release, nor dotted like an "
                "application's; correct it, or upgrade harness-replay"
            )
        for name in sessions_named_in(record):
            if name not in (None, self.session_id):
                raise ValueError(
                    f"it belongs to session {name!r} and the header to {self.session_id!r}; "
                    "to rename a session, give the import the new id and leave the file as it is"
                )


def _session_in(line: bytes) -> str:
    header = msgspec.json.decode(line, type=_Header) if line.startswith(b"{") else _Header()
    if header.format != FORMAT:
        raise ValueError(
            "this is not the header of an export; remove whatever precedes the header, "
            "or make the file with harness-replay export"
        )
    if type(header.version) is not int:
        raise ValueError('its "version" is no plain integer; a tool may have rewritten the numbers')
    if header.version != VERSION:
        raise ValueError(
            f"the export has version {header.version!r}, and this release reads version "
            f"{VERSION}; upgrade harness-replay"
        )
    if not isinstance(header.session, str):
        raise ValueError('the header lacks its "session"')
    return session_id_text(header.session)
