"""`ls`: a store's sessions."""

from contextlib import aclosing
from typing import get_args

import click

from harness_replay.cli.common import json_option, open_store, print_json, run_async, say
from harness_replay.cli.lines import moment
from harness_replay.cli.screen import Screen
from harness_replay.harness import finder_of
from harness_replay.session.filters import Condition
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
@click.option(
    "--state",
    "states",
    type=click.Choice(get_args(Condition)),
    multiple=True,
    help="Only sessions in this state. May be repeated.",
)
@click.option("--recent", is_flag=True, help="The last written first, not by id.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="At most this many.")
@json_option
@run_async
async def ls(
    store: str, states: tuple[str, ...], recent: bool, limit: int | None, as_json: bool
) -> None:
    """List sessions: who is running, waiting or stuck."""
    found: dict[str, SessionInfo] = {}
    expected = None if states else limit
    async with (
        open_store(store) as harness,
        aclosing(finder_of(harness).walk(recent=recent, expected=expected)) as infos,
    ):
        async for info, _ in infos:
            if not states or info.state in states:
                found[info.id] = info  # By recency, one that is written meanwhile can come twice.
            if len(found) == limit:
                break
    if as_json:
        for info in found.values():
            print_json(info)
    elif found:
        header = ("SESSION", "STATE", "GATES", "RECORDS", "SIZE", "LAST ACTIVITY")
        Screen().table(header, [_row(info) for info in found.values()])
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
