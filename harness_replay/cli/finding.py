"""The filters that several commands share, and `search`, `events` and `index`."""

import functools
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, get_args

import click

from harness_replay.cli.common import json_line, json_option, open_store, print_json, run_async, say
from harness_replay.cli.replay import fields_of, view_option
from harness_replay.cli.screen import Screen
from harness_replay.errors import (
    ReplayError,
    SessionDeletedError,
    StoreError,
    spares_other_sessions,
)
from harness_replay.events.open_turns import TurnStatus
from harness_replay.harness import finder_of, journals_of
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.index import IndexUnusableError
from harness_replay.journal.views import ViewName
from harness_replay.session.filters import Condition, Filters, typed_value
from harness_replay.session.passages import needle_of
from harness_replay.session.search import search_page

_FILTER_OPTIONS = [
    click.option("--owner", metavar="NAME", help="Only this owner's sessions."),
    click.option("--prefix", metavar="TEXT", help="Only sessions whose ids begin so."),
    click.option(
        "--state",
        "states",
        type=click.Choice(get_args(Condition)),
        multiple=True,
        help="Only sessions in this state. May be repeated.",
    ),
    click.option(
        "--last-turn",
        type=click.Choice(get_args(TurnStatus)),
        help="Only sessions whose latest turn has this status.",
    ),
    click.option(
        "--metadata",
        metavar="KEY=VALUE",
        multiple=True,
        help="Only sessions with this metadata. The value is JSON, or else text. May be repeated.",
    ),
]


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as one argument, `filters`."""

    @functools.wraps(command)
    def with_filters(
        owner: str | None,
        prefix: str | None,
        states: tuple[str, ...],
        last_turn: str | None,
        metadata: tuple[str, ...],
        **others: Any,
    ) -> None:
        pairs = [pair.partition("=") for pair in metadata]
        if not all(equals for _, equals, _ in pairs):
            raise click.BadParameter("give it as KEY=VALUE.", param_hint="--metadata")
        wanted = {key: typed_value(text) for key, _, text in pairs}
        command(filters=Filters.checked(owner, prefix, states, last_turn, wanted), **others)

    decorated: Callable[..., None] = with_filters
    for option in reversed(_FILTER_OPTIONS):
        decorated = option(decorated)
    return decorated


class Damage:
    """Lets a command go on past damaged sessions, and fail at its end."""

    def __init__(self) -> None:
        self._sessions = 0

    def pass_over(self, error: ReplayError | SessionDeletedError) -> None:
        if isinstance(error, ReplayError):
            if not spares_other_sessions(error):
                raise error
            self._sessions += 1
            say(f"warning: {error}", err=True)

    def raise_if_any(self) -> None:
        if self._sessions:
            raise click.ClickException(
                f"{self._sessions} damaged session(s) could be read only in part; "
                "run 'harness-replay verify'"
            )


@click.command()
@click.argument("store")
@click.argument("query")
@filter_options
@click.option(
    "--limit",
    type=click.IntRange(1),
    default=100,
    show_default=True,
    metavar="N",
    help="At most this many hits.",
)
@json_option
@run_async
async def search(store: str, query: str, filters: Filters, limit: int, as_json: bool) -> None:
    """Find text in the ids, titles and public events of all sessions."""
    async with open_store(store) as harness:
        hits = await search_page(finder_of(harness), needle_of(query), filters, None, limit + 1)
    if as_json:
        for hit in hits[:limit]:
            print_json(hit)
    elif hits:
        rows = [[(h.session_id, ""), (str(h.seq or "id"), "dim"), (h.snippet, "")] for h in hits]
        Screen().table(("SESSION", "SEQ", "TEXT"), rows[:limit])
    else:
        say("no matches")
    if len(hits) > limit:
        say("there are more; raise --limit", err=True)


@click.command()
@click.argument("store")
@view_option
@filter_options
@run_async
async def events(store: str, view: ViewName, filters: Filters) -> None:
    """Print the events of all sessions as JSON Lines, with large records resolved."""
    damage = Damage()
    async with open_store(store) as harness, aclosing(finder_of(harness).walk(filters)) as found:
        async for info, _ in found:
            session = {"session_id": info.id, "owner": info.owner}
            try:
                async with journals_of(harness).stored(info.id, view=view) as cursor:
                    while records := await take_slice(cursor):
                        lines = (json_line(session | fields_of(record)) for record in records)
                        click.echo(b"".join(lines), nl=False)
            except (ReplayError, SessionDeletedError) as error:
                damage.pass_over(error)
    damage.raise_if_any()


@click.command()
@click.argument("store")
@click.option("--rebuild", is_flag=True, help="Throw the present index away first.")
@run_async
async def index(store: str, rebuild: bool) -> None:
    """Bring the index up to date, so that filters and searches are quick."""
    async with open_store(store, write=True) as harness:
        its_index = journals_of(harness).backend.index
        try:
            if rebuild and its_index is not None:
                await its_index.forget(None)
            await finder_of(harness).indexer.update(text=True)
        except IndexUnusableError as error:
            raise StoreError(f"the index cannot be written: {error}") from None
    say("the index is up to date")
