"""`gates`, `answer` and `interrupt`: what waits for a person, and what a person can do."""

from typing import Any

import click

from harness_replay.cli.common import (
    by_option,
    json_object,
    json_option,
    open_store,
    print_json,
    run_async,
    say,
)
from harness_replay.cli.lines import gate_lines
from harness_replay.cli.screen import Screen


@click.command()
@click.argument("store")
@click.argument("session", required=False)
@click.option("--owner", metavar="NAME", help="Only those in this owner's sessions.")
@json_option
@run_async
async def gates(store: str, session: str | None, owner: str | None, as_json: bool) -> None:
    """List the open gates, of one session or of all."""
    async with open_store(store, session) as harness:
        found = await harness.open_gates(session, owner=owner)
    if as_json:
        for gate in found:
            print_json(gate)
    elif found:
        screen = Screen()
        for gate in found:
            screen.gap()
            screen.heading(f"Session {gate.session_id}")
            for line in gate_lines(gate):
                screen.line(line)
    else:
        say("no open gates")


@click.command()
@click.argument("store")
@click.argument("session")
@click.argument("gate")
@click.argument("action")
@click.option("--text", help="The answer to a free question, or a remark.")
@click.option(
    "--arguments",
    metavar="JSON",
    callback=json_object,
    help="""Editable arguments to change, as in '{"amount": 25}'.""",
)
@click.option("--always", is_flag=True, help="Approve its like for the rest of the session.")
@by_option
@click.option("--answer-id", metavar="ID", help="Makes the command safe to repeat.")
@json_option
@run_async
async def answer(
    store: str,
    session: str,
    gate: str,
    action: str,
    text: str | None,
    arguments: dict[str, Any] | None,
    always: bool,
    by: str | None,
    answer_id: str | None,
    as_json: bool,
) -> None:
    """Answer a gate with one of its actions.

    GATE is the id that `gates` prints. The first answer wins; a later one is told who won.
    """
    async with open_store(store, session, write=True) as harness:
        resolved = await harness.answer(
            session,
            gate,
            action,
            text=text,
            by=by,
            answer_id=answer_id,
            arguments=arguments,
            always=always,
        )
    if as_json:
        print_json(resolved)
    else:
        say(f"answered gate {resolved.gate_id}: {resolved.action}")


@click.command()
@click.argument("store")
@click.argument("session")
@click.option("--turn", metavar="ID", help="Only this turn.  [default: every open turn]")
@by_option
@json_option
@run_async
async def interrupt(
    store: str, session: str, turn: str | None, by: str | None, as_json: bool
) -> None:
    """End a session's open turns, and close their gates."""
    async with open_store(store, session, write=True) as harness:
        interrupted = await harness.interrupt(session, turn, by=by)
    if as_json:
        print_json({"session_id": session, "interrupted": interrupted})
    else:
        say("interrupted" if interrupted else "no open turn to interrupt")
