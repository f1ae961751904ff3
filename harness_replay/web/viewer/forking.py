"""The route that forks a session."""

from typing import Annotated

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from harness_replay import operations
from harness_replay.limits import MAX_SEQ
from harness_replay.web import inputs
from harness_replay.web.problems import json_response
from harness_replay.web.service import Service


class _Fork(msgspec.Struct, forbid_unknown_fields=True):
    new_id: str
    at_seq: Annotated[int, msgspec.Meta(ge=0, le=MAX_SEQ)] | None = None


async def fork(service: Service, request: Request) -> Response:
    """A fork copies internal records to an id that others may read, so it takes `inspect` too."""
    session_id = await service.session_to_inspect(request)
    await service.access.require(request, session_id, "fork")
    body = await inputs.read_json(request, _Fork, service.limits.body_bytes)
    new_id = inputs.valid_id(body.new_id, "the fork's id")
    await service.access.require(request, new_id, "send")
    made = await operations.fork_session(service.harness, session_id, new_id, at_seq=body.at_seq)
    return json_response({"session_id": made.session_id, "seq": made.seq}, 201)
