"""`replay`: one view of a journal, a line an item."""

from typing import get_args

import click
import msgspec

from harness_replay._ids import loop_to_read
from harness_replay.cli.common import (
    SEQ,
    inert,
    json_line,
    json_option,
    loop_option,
    open_store,
    run_async,
)
from harness_replay.harness import journals_of
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.records import StoredRecord
from harness_replay.journal.views import ViewName

view_option = click.option(
    "--view",
    type=click.Choice(get_args(ViewName)),
    default="public",
    show_default=True,
    help="'internal' adds internal events; 'records' is everything, private payloads included.",
)


@click.command()
@click.argument("store")
@click.argument("session")
@view_option
@loop_option
@click.option("--from", "first", type=SEQ, default=1, metavar="SEQ", help="Start at this seq.")
@json_option
@run_async
async def replay(
    store: str, session: str, view: ViewName, loop: str | None, first: int, as_json: bool
) -> None:
    """Print a journal's items in order, with their JSON as stored."""
    as_line = _for_programs if as_json else _for_people
    async with open_store(store, session) as harness:
        cursor = journals_of(harness).stored(session, first, view=view, loop_id=loop_to_read(loop))
        async with cursor:
            while records := await take_slice(cursor):
                click.echo(b"".join(map(as_line, records)), nl=False)


def _one_line(body: bytes) -> bytes:
    """Valid JSON has line breaks only between tokens, where a space does as well."""
    return body.replace(b"\n", b" ").replace(b"\r", b" ")


def fields_of(record: StoredRecord) -> dict[str, object]:
    seq, kind, type_name, record_id, body, *_ = record
    raw = msgspec.Raw(_one_line(body))
    return {"seq": seq, "kind": kind, "type": type_name, "id": record_id, "body": raw}


def _for_programs(record: StoredRecord) -> bytes:
    return json_line(fields_of(record))


def _for_people(record: StoredRecord) -> bytes:
    body = _one_line(record.body).decode(errors="replace")
    return f"{record.seq:>6}  {record.kind:<13}  {inert(record.type):<20}  {inert(body)}\n".encode()
