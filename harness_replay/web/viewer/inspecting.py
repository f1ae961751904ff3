"""The routes that show internal records. Each begins with `Service.session_to_inspect`."""

import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, BinaryIO, cast
from urllib.parse import quote

from anyio.to_thread import run_sync
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from harness_replay import operations
from harness_replay.errors import ReplayError, is_transient
from harness_replay.events import types as ev
from harness_replay.events.base import event_body
from harness_replay.events.model_calls import MODEL_CALL_TOPIC, call_noted_in
from harness_replay.harness import Harness, journals_of
from harness_replay.journal.backwards import newest_first
from harness_replay.journal.model_calls import ModelCall
from harness_replay.limits import MIB
from harness_replay.session.tools import ARGUMENTS_TOPIC, OUTCOME_TOPIC
from harness_replay.web.problems import Refusal
from harness_replay.web.service import Service
from harness_replay.web.viewer import values
from harness_replay.web.viewer.changes import changes_between
from harness_replay.web.viewer.picture import seconds_between
from harness_replay.web.viewer.reading import built, event_at, required_seq
from harness_replay.web.viewer.slimming import named_arguments


async def note(service: Service, request: Request) -> Response:
    session_id = await service.session_to_inspect(request)
    event = await event_at(service, session_id, required_seq(request), internal=True)

    def build() -> object:
        shown: dict[str, Any] = {"json": values.as_json(event_body(event))}
        if isinstance(event, ev.InternalNote) and isinstance(data := event.data, dict):
            if event.topic == ARGUMENTS_TOPIC:
                shown["fields"] = values.as_fields(named_arguments(data.get("arguments")))
            elif event.topic == OUTCOME_TOPIC:
                error, result = data.get("error"), data.get("shown", data.get("result"))
                shown["error"] = error and values.as_lines(error)
                shown["result"] = None if error and result is None else values.as_lines(result)
        return shown

    return await built(build)


async def model_call(service: Service, request: Request) -> Response:
    session_id, harness = await service.session_to_inspect(request), service.harness
    seq = required_seq(request)
    if (call := await harness.model_call(session_id, seq)) is None:
        raise Refusal(404, "NotFound", f"there is no model call at seq {seq}; reload the page")
    earlier = await _call_before(harness, session_id, call)

    def build() -> object:
        sent, first_token = call.request, call.first_token_at
        shown: dict[str, Any] = {
            "key": call.key,
            "error": call.error,
            "first_token_seconds": first_token and seconds_between(call.started_at, first_token),
            "json": None if sent is None else values.as_json(sent),
            "text": None if sent is None else values.as_lines(sent),
        }
        if sent is not None and earlier is not None:
            shown |= {"before": earlier[0], "changes": list(changes_between(earlier[1], sent))}
        return shown

    return await built(build)


async def _call_before(
    harness: Harness, session_id: str, call: ModelCall
) -> tuple[int, Any] | None:
    """The seq and the request of the same agent's call before this one, if it can be read."""

    def needs(kind: str, loop_id: str | None, topic: str | None) -> bool:
        return loop_id == call.loop_id and (topic == MODEL_CALL_TOPIC or kind == "LoopStarted")

    try:
        walk = newest_first(journals_of(harness), session_id, call.seq - 1, needs)
        async with aclosing(walk) as notes:
            found = await anext(notes, None)
        if found is None or found.seq is None or (noted := call_noted_in(found.event)) is None:
            return None
        earlier = await harness.model_call(session_id, found.seq - (noted.error is None))
        sent = earlier and await run_sync(lambda: earlier.request)
        return None if earlier is None or sent is None else (earlier.seq, sent)
    except ReplayError as error:
        if is_transient(error):
            raise
        return None


async def export(service: Service, request: Request) -> Response:
    """It is whole before the first byte is sent, so a failure is an error and no short file."""
    session_id = await service.session_to_inspect(request)
    file = cast(BinaryIO, await run_sync(tempfile.TemporaryFile))
    try:
        await operations.export_session(service.harness, session_id, file)
        size = await run_sync(file.seek, 0, os.SEEK_END)
    except BaseException:
        file.close()
        raise
    name = quote(f"{session_id}.jsonl", safe="")
    headers = {
        "cache-control": "no-store",
        "content-disposition": f"attachment; filename*=UTF-8''{name}",
        "content-length": str(size),
        "x-content-type-options": "nosniff",
    }
    return StreamingResponse(_chunks(file), headers=headers, media_type="application/x-ndjson")


async def _chunks(file: BinaryIO) -> AsyncIterator[bytes]:
    with file:
        await run_sync(file.seek, 0)
        while chunk := await run_sync(file.read, MIB):
            yield chunk
