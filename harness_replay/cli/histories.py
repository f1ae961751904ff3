"""Which of the files that `import` reads this is, and the sessions that a framework's one holds."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Literal

import aiofiles
import click

from harness_replay.harness import Harness

Kind = Literal["export", "sqlite", "messages"]
Import = Callable[[Harness], Awaitable[str]]

_HEAD_BYTES = 4096
# Byte-order marks and white space.
_BEFORE_JSON = b"\xef\xbb\xbf\xff\xfe \t\r\n"
_PARTS = re.compile(rb'"parts\\?"\s*:')
_OF_AN_EXPORT = re.compile(rb'"harness-replay-export"|"seq"\s*:')


async def kind_of(path: str) -> Kind:
    try:
        async with aiofiles.open(path, "rb") as file:
            head = await file.read(_HEAD_BYTES)
    except OSError:
        return "export"  # Its reader says why the file cannot be read.
    if head.startswith(b"SQLite format 3\0"):
        return "sqlite"
    head = head.replace(b"\0", b"").lstrip(_BEFORE_JSON)  # UTF-16 has zero bytes.
    has_parts = _PARTS.search(head) and not _OF_AN_EXPORT.search(head)
    return "messages" if head.startswith(b"[") or has_parts else "export"


async def imports_of(
    kind: Kind, path: str, new_id: str | None, chosen: tuple[str, ...], table: str | None
) -> dict[str, Import]:
    """By the name of each session in the file, the function that imports it."""
    if kind == "messages":
        from harness_replay.integrations.pydantic_ai import import_messages

        name = new_id or Path(path).stem
        return {name: partial(import_messages, path=path, session_id=name)}
    from harness_replay.integrations.openai_agents import importing

    table = table or importing.DEFAULT_TABLE
    names = chosen or await importing.sqlite_session_ids(path, table=table)
    if not names:
        raise click.ClickException("the database holds no messages")
    if new_id is not None and len(names) > 1:
        raise click.UsageError(f"--as names one session of {len(names):,}; pick it with --session")
    read = partial(importing.import_sqlite_session, path=path, session_id=new_id, table=table)
    return {name: partial(read, source_id=name) for name in names}
