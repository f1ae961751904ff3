"""Exporting a recording again, with other requests in the notes of its model calls."""

import os
from collections.abc import Mapping
from typing import BinaryIO

import msgspec

from harness_replay.events import types as ev
from harness_replay.events.model_calls import call_noted_in
from harness_replay.events.request_diff import Reference
from harness_replay.harness import connect, journals_of
from harness_replay.journal.encoding import Encoder
from harness_replay.journal.records import EventRecord, RecordDelivery
from harness_replay.operations import export_session
from harness_replay.operations.sink import new_session
from harness_replay.operations.source import entry_of
from harness_replay.session.requests import RequestLog
from harness_replay.testing.recorded import Contents, requests_of


async def export_with_requests(
    contents: Contents, new_requests: Mapping[int, bytes], path: str | os.PathLike[str] | BinaryIO
) -> None:
    """`new_requests` are JSON, by the seq of their note. Every record keeps its seq and its id.

    A request is stored as its difference from an earlier one, so all of them are written anew.
    """
    session_id, old = contents.session_id, requests_of(contents)
    async with connect(
        "memory:", events=contents.classes, unknown="keep", limits=contents.limits
    ) as harness:
        journals = journals_of(harness)
        encoder = Encoder(journals.registry, journals.limits, session_id)
        written = contents._replace(records=[])
        log = RequestLog(journals, session_id, 0, requests_of(written))
        # A call's request was stored before its reply, so it cannot refer to that.
        batch: list[RecordDelivery] = []
        async with new_session(journals, session_id) as sink:
            for stored in contents.records:
                event = stored.record.event if isinstance(stored.record, EventRecord) else None
                call = call_noted_in(event) if event else None
                if (
                    isinstance(event, ev.InternalNote)
                    and call
                    and call.request is not msgspec.UNSET
                ):
                    if stored.seq in new_requests:
                        request = msgspec.json.decode(new_requests[stored.seq])
                    else:
                        request = (await old.request(Reference.to(event, stored.seq))).value
                    call.request, call.base = await log.stored(request, event.loop_id)
                    note = encoder.record(msgspec.structs.replace(event, data=call))
                    stored = stored._replace(body=note.body, record=note.record)
                written.records.append(stored)
                await sink.add(entry_of(stored))
                batch.append(RecordDelivery(stored.record, stored.seq))
                if stored.end:
                    log.committed(batch)
                    batch = []
            await sink.flush()
        await export_session(harness, session_id, path)
