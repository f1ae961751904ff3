"""Requests for a session's writer, as files named `<session>.<request id>`. Blocking."""

import contextlib
import os
from collections.abc import Collection, Iterator

from harness_replay._tasks import log
from harness_replay.backends.files import disk
from harness_replay.backends.files.layout import Layout, SessionFiles, file_name


def _path(files: SessionFiles, request_id: str) -> str:
    return f"{files.layout.inbox}/{files.name}.{request_id}"


def post(files: SessionFiles, request_id: str, request: bytes) -> None:
    owner = files.layout.owner
    while True:
        owner.make_directory(files.layout.inbox, durable=False)
        try:
            return owner.replace_file(_path(files, request_id), request, durable=False)
        except FileNotFoundError as error:
            if error.filename2 is None:  # Otherwise the temporary file was taken for a leftover.
                raise


@contextlib.contextmanager
def _passing_over_forbidden() -> Iterator[None]:
    """Such a request's sender is told that it was not taken. Other work must go on."""
    try:
        yield
    except PermissionError as error:
        log.warning("a request cannot be read: %s", disk.explain_in_store(error))


def _names(layout: Layout) -> list[str]:
    with _passing_over_forbidden():
        return disk.names_in(layout.inbox)
    return []


def read(files: SessionFiles) -> dict[str, bytes]:
    found = []
    for name in _names(files.layout):
        owner, _, request_id = name.partition(".")
        if owner == files.name:
            with (
                _passing_over_forbidden(),
                contextlib.suppress(FileNotFoundError),
                open(_path(files, request_id), "rb") as file,
            ):
                found.append((os.fstat(file.fileno()).st_mtime_ns, request_id, file.read()))
    return {request_id: request for _, request_id, request in sorted(found)}


def withdraw(files: SessionFiles, request_id: str) -> None:
    disk.remove(_path(files, request_id))


def ids_with_requests(layout: Layout, session_ids: Collection[str]) -> list[str]:
    owners = {name.partition(".")[0] for name in _names(layout)}
    return [id_ for id_ in session_ids if file_name(id_) in owners] if owners else []
