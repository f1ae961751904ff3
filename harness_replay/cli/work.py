"""`work`, `send` and `retry`: running an agent's turns, and asking for them."""

import asyncio
import signal
import sys
from collections.abc import Iterable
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
from harness_replay.cli.importing import agent_option, events_option
from harness_replay.cli.lines import Wording, gate_lines
from harness_replay.cli.screen import Screen
from harness_replay.events.base import Event
from harness_replay.events.turns import TranscriptTurn
from harness_replay.events.types import Gate, GateOpened
from harness_replay.harness import Harness, connect
from harness_replay.worker.job import Agent
from harness_replay.worker.worker import DRAIN_SECONDS, MAX_ATTEMPTS, MAX_RUNNING_TURNS, Worker

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_wait_option = click.option(
    "--wait",
    is_flag=True,
    help="Print the turn once it has ended or waits for a person. Exit with 1 if it ended badly.",
)


@click.command()
@click.argument("store")
@agent_option
@events_option
@click.option(
    "--agent-name", help="Take the turns that were sent to this name.  [default: to none]"
)
@click.option(
    "--drain-seconds",
    type=click.FloatRange(0),
    default=DRAIN_SECONDS,
    show_default=True,
    help="How long running calls get to finish when it stops.",
)
@click.option(
    "--max-attempts",
    type=click.IntRange(1),
    default=MAX_ATTEMPTS,
    show_default=True,
    help="How often a turn is resumed without progress before it fails.",
)
@click.option(
    "--max-running-turns",
    type=click.IntRange(1),
    default=MAX_RUNNING_TURNS,
    show_default=True,
    help="How many turns run at once.",
)
@run_async
async def work(
    store: str, agent: Agent, events: Iterable[type[Event]] | None, **options: Any
) -> None:
    """Run queued prompts and paused turns with an agent function.

    SIGTERM or Ctrl-C lets running calls finish and pauses their turns. A second one ends the
    process at once. Either way, the next worker goes on with them.
    """
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_signal(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stop.set)

    async with connect(store, events=events or (), unknown="keep") as harness:
        worker = Worker(harness, agent, **options)
        for number in _STOP_SIGNALS:
            signal.signal(number, on_signal)
        async with worker:
            say("waiting for turns", err=True)
            await stop.wait()
            say("stopping; running calls may finish first", err=True)


@click.command()
@click.argument("store")
@click.argument("session")
@click.argument("prompt")
@by_option
@click.option(
    "--context", metavar="JSON", callback=json_object, help="An object that only the agent sees."
)
@click.option("--agent-name", metavar="NAME", help="The name of the workers that may take it.")
@click.option("--turn-id", metavar="ID", help="Makes the command safe to repeat.")
@_wait_option
@json_option
@run_async
async def send(
    store: str,
    session: str,
    prompt: str,
    by: str | None,
    context: dict[str, Any] | None,
    agent_name: str | None,
    turn_id: str | None,
    wait: bool,
    as_json: bool,
) -> None:
    """Queue a prompt for a worker, and print its turn's id.

    With - as the PROMPT, it is read from standard input.
    """
    if prompt == "-":
        prompt = await asyncio.to_thread(sys.stdin.read)
    async with open_store(store, create=True) as harness:
        turn_id = await harness.send(
            session, prompt, turn_id=turn_id, by=by, context=context, agent_name=agent_name
        )
        await _report(harness, session, turn_id, wait=wait, as_json=as_json)


@click.command()
@click.argument("store")
@click.argument("session")
@click.argument("turn", required=False)
@_wait_option
@json_option
@run_async
async def retry(store: str, session: str, turn: str | None, wait: bool, as_json: bool) -> None:
    """Queue a failed or interrupted turn again, and print the new turn's id.

    TURN is the session's last turn by default. What it had finished is not done again.
    """
    async with open_store(store, session, write=True) as harness:
        if turn is None:
            turns = reversed((await harness.transcript(session)).turns)
            turn = next((t.id for t in turns if t.id and t.parent_turn_id is None), None)
        if turn is None:
            raise click.ClickException(f"session {session!r} has no turn to retry")
        turn_id = await harness.retry(session, turn)
        await _report(harness, session, turn_id, wait=wait, as_json=as_json)


async def _report(
    harness: Harness, session: str, turn_id: str, *, wait: bool, as_json: bool
) -> None:
    fields = {"session_id": session, "turn_id": turn_id}
    if not as_json:
        say(turn_id)
    elif not wait:
        print_json(fields)
    if not wait:
        return
    turn = await harness.wait(session, turn_id)
    gates = await harness.open_gates(session) if turn.status in ("running", "paused") else []
    if as_json:
        outcome = {"status": turn.status, "error": turn.error, "output": turn.output}
        print_json(fields | outcome | {"messages": turn.messages, "gates": gates})
    else:
        _print_turn(turn, gates)
    if turn.status in ("failed", "interrupted"):
        raise click.exceptions.Exit(1)


def _print_turn(turn: TranscriptTurn, gates: list[Gate]) -> None:
    screen, wording = Screen(), Wording(full=False)
    for event in turn.events:
        if not (isinstance(event, GateOpened) and event.gate in gates):
            for line in wording.of_event(event):
                screen.line(line)
    for gate in gates:
        for line in gate_lines(gate):
            screen.line(line)
