"""Requests for a session's writer, as files named `<session>.<request id>`. Blocking."""

import contextlib
import os
from collections.abc import Collection

from harness_replay.backends.files import disk
from harness_replay.backends.files.layout import Layout, SessionFiles, file_name


def _path(files: SessionFiles, request_id: str) -> str:
    return f"{files.layout.inbox}/{files.name}.{request_id}"


def post(files: SessionFiles, request_id: str, request: bytes) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(files.layout.inbox, 0o700)
    disk.replace_file(_path(files, request_id), request, durable=False)


def read(files: SessionFiles) -> dict[str, bytes]:
    found = []
    for name in disk.names_in(files.layout.inbox):
        owner, _, request_id = name.partition(".")
        if owner == files.name:
            with (
                contextlib.suppress(FileNotFoundError),
                open(_path(files, request_id), "rb") as file,
            ):
                found.append((os.fstat(file.fileno()).st_mtime_ns, request_id, file.read()))
    return {request_id: request for _, request_id, request in sorted(found)}


def withdraw(files: SessionFiles, request_id: str) -> None:
    disk.remove(_path(files, request_id))


def ids_with_requests(layout: Layout, session_ids: Collection[str]) -> list[str]:
    owners = {name.partition(".")[0] for name in disk.names_in(layout.inbox)}
    return [id_ for id_ in session_ids if file_name(id_) in owners] if owners else []
