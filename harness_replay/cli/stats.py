"""`stats`: turns, failures, durations and tokens, by day, model, tool or owner."""

from contextlib import aclosing
from datetime import datetime, timedelta
from typing import get_args

import click

from harness_replay.cli.common import json_option, open_store, print_json, run_async, say
from harness_replay.cli.finding import Damage, filter_options
from harness_replay.cli.measures import duration
from harness_replay.cli.screen import Screen
from harness_replay.cli.tallies import Grouping, SessionCounts, Tallies, Tally
from harness_replay.errors import ReplayError, SessionDeletedError
from harness_replay.harness import finder_of, journals_of
from harness_replay.session.filters import Filters

_DAY = click.DateTime(["%Y-%m-%d"])
_NAMELESS = {"model": "(unnamed model)", "owner": "(no owner)", "tool": "(unnamed tool)"}


@click.command()
@click.argument("store")
@click.option(
    "--by",
    type=click.Choice(get_args(Grouping)),
    default="day",
    show_default=True,
    help="What a line stands for. Days are in UTC.",
)
@click.option("--since", type=_DAY, metavar="DAY", help="From this day on, such as 2030-01-31.")
@click.option("--until", type=_DAY, metavar="DAY", help="Up to the end of this day.")
@filter_options
@json_option
@run_async
async def stats(
    store: str,
    by: Grouping,
    since: datetime | None,
    until: datetime | None,
    filters: Filters,
    as_json: bool,
) -> None:
    """Count turns, failures, tool errors, durations and tokens."""
    tallies = Tallies(by, since.date() if since else None, until.date() if until else None)
    damage = Damage()
    async with open_store(store) as harness, aclosing(finder_of(harness).walk(filters)) as found:
        async for info, _ in found:
            session = SessionCounts()
            try:
                async with journals_of(harness).events(info.id, 1, view="internal") as cursor:
                    async for delivery in cursor:
                        session.apply(delivery)
            except (ReplayError, SessionDeletedError) as error:
                damage.pass_over(error)
            tallies.add(session, info.owner)
    groups = sorted(tallies.groups.items(), key=lambda group: (group[0] is None, group[0] or ""))
    if as_json:
        for key, tally in groups:
            print_json({by: key} | _fields(tally))
    elif groups:
        rows = [_row(by, key or _NAMELESS.get(by, ""), tally) for key, tally in groups]
        rows += [_row(by, "total", tallies.total)] if len(rows) > 1 else []
        Screen().table(list(rows[0]), [[(text, "") for text in row.values()] for row in rows])
    else:
        say("nothing to count")
    damage.raise_if_any()


def _fields(tally: Tally) -> dict[str, object]:
    return {
        "turns": tally.turns.count,
        "failed_turns": tally.turns.failed,
        "turn_seconds": tally.turns.durations(),
        "model_calls": tally.model_calls.count,
        "model_errors": tally.model_calls.failed,
        "model_seconds": tally.model_calls.durations(),
        "tool_calls": tally.tool_calls.count,
        "tool_errors": tally.tool_calls.failed,
        "tool_seconds": tally.tool_calls.durations(),
        "input_tokens": tally.usage.input_tokens,
        "output_tokens": tally.usage.output_tokens,
    }


def _row(by: Grouping, name: str, tally: Tally) -> dict[str, str]:
    """A tool has no tokens, and a model no tool calls. Durations are of what a line stands for."""
    numbers = {"TURNS": tally.turns.count, "FAILED": tally.turns.failed}
    if by != "tool":
        numbers |= {
            "MODEL CALLS": tally.model_calls.count,
            "MODEL ERRORS": tally.model_calls.failed,
        }
    if by != "model":
        numbers |= {"TOOL CALLS": tally.tool_calls.count, "TOOL ERRORS": tally.tool_calls.failed}
    if by != "tool":
        numbers |= {"TOKENS IN": tally.usage.input_tokens, "TOKENS OUT": tally.usage.output_tokens}
    row = {by.upper(): name} | {title: f"{number:,}" for title, number in numbers.items()}
    timed = {"model": tally.model_calls, "tool": tally.tool_calls}.get(by, tally.turns).durations()
    for share in ("median", "p95"):
        row[share.upper()] = duration(timedelta(seconds=timed[share])) if timed else "-"
    return row
