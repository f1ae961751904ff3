"""`ls`: a store's sessions."""

from contextlib import aclosing

import click

from harness_replay.cli.common import json_option, open_store, print_json, run_async, say
from harness_replay.cli.finding import filter_options
from harness_replay.cli.lines import moment
from harness_replay.cli.screen import Screen
from harness_replay.harness import finder_of
from harness_replay.session.filters import Filters
from harness_replay.session.listing import SessionInfo

_STYLES = {
    "running": "green",
    "waiting": "yellow",
    "ready": "cyan",
    "stuck": "red",
    "damaged": "bold red",
}


@click.command()
@click.argument("store")
@filter_options
@click.option("--recent", is_flag=True, help="The last written first, not by id.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="At most this many.")
@json_option
@run_async
async def ls(store: str, filters: Filters, recent: bool, limit: int | None, as_json: bool) -> None:
    """List sessions: who is running, waiting or stuck."""
    found: list[SessionInfo] = []
    async with (
        open_store(store) as harness,
        aclosing(finder_of(harness).walk(filters, recent=recent, expected=limit)) as infos,
    ):
        async for info, _ in infos:
            found.append(info)
            if len(found) == limit:
                break
    if as_json:
        for info in found:
            print_json(info)
    elif found:
        header = ["SESSION", "STATE", "GATES", "RECORDS", "SIZE", "LAST ACTIVITY"]
        details = [name for name in ("owner", "title") if any(getattr(i, name) for i in found)]
        rows = [_row(i) + [(getattr(i, name) or "-", "") for name in details] for i in found]
        Screen().table(header + [name.upper() for name in details], rows)
    else:
        say("no sessions")


def _row(info: SessionInfo) -> list[tuple[str, str]]:
    from rich.filesize import decimal

    return [
        (info.id, ""),
        (info.state, _STYLES.get(info.state, "dim")),
        (str(info.open_gates or "-"), ""),
        (f"{info.last_seq:,}", ""),
        (decimal(info.size_bytes), ""),
        (moment(info.last_activity), ""),
    ]
