"""`show`: a session's transcript."""

import heapq
from collections import Counter
from collections.abc import Iterable
from functools import partial

import click
import msgspec

from harness_replay._ids import loop_to_read
from harness_replay.cli.common import (
    SEQ,
    json_line,
    json_option,
    loop_option,
    open_store,
    print_json,
    run_async,
)
from harness_replay.cli.lines import Line, Wording, gate_lines, loop_name, moment
from harness_replay.cli.measures import Measures
from harness_replay.cli.screen import Screen
from harness_replay.errors import ReplayError
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.events.outline import Outline, Part
from harness_replay.events.transcript import Transcript
from harness_replay.events.turns import TranscriptTurn, TurnNode
from harness_replay.events.types import GateOpened
from harness_replay.harness import journals_of
from harness_replay.journal.model_calls import ModelCall, ModelCallCursor
from harness_replay.limits import MAX_SEQ


@click.command()
@click.argument("store")
@click.argument("session")
@loop_option
@click.option("--full", is_flag=True, help="Cut nothing short, and show bookkeeping events too.")
@click.option(
    "--at", "at_seq", type=SEQ, metavar="SEQ", help="As it was when this was the last seq."
)
@click.option(
    "--details/--no-details",
    default=None,
    help="Show seqs, durations and tokens. On by default if the session has recorded model calls.",
)
@click.option(
    "--request", type=SEQ, metavar="SEQ", help="Print only what this model call was sent, as JSON."
)
@json_option
def show(
    store: str,
    session: str,
    loop: str | None,
    full: bool,
    at_seq: int | None,
    details: bool | None,
    request: int | None,
    as_json: bool,
) -> None:
    """Print a session's conversation, ending at its open gates."""
    if request is not None:
        line = json_line(_read_request(store, session, request))
        click.echo(line.rstrip() if as_json else msgspec.json.format(line.rstrip(), indent=2))
        return
    outline, calls = Outline(), list[ModelCall]()
    # Printed outside the event loop, where Ctrl-C takes effect at once.
    fault = _read(store, session, loop, at_seq, outline, None if details is False else calls)
    measures = Measures(calls) if details or calls else None
    if as_json:
        print_json(_as_json(session, outline.transcript, measures))
    else:
        last_seq = max(outline.transcript.last_seq, calls[-1].seq if calls else 0)
        screen = Screen(len(str(last_seq)) if measures else 0)
        screen.heading(f"Session {session}", "" if at_seq is None else f"as of seq {at_seq}")
        _print_turns(screen, outline, Wording(full=full), measures)
        if fault is None:  # Otherwise an answer may lie beyond the damage.
            _print_open_gates(screen, outline.transcript)
    if fault is not None:
        raise fault


@run_async
async def _read(
    store: str,
    session: str,
    loop: str | None,
    at_seq: int | None,
    outline: Outline,
    calls: list[ModelCall] | None,
) -> ReplayError | None:
    async with open_store(store, session) as harness:
        journals, last = journals_of(harness), MAX_SEQ if at_seq is None else at_seq
        if at_seq is not None and at_seq > (tip := await harness.store.tip(session)):
            raise click.BadParameter(f"the session ends at seq {tip}.", param_hint="--at")
        try:
            async for delivery in journals.events(session, 1, last, loop_id=loop_to_read(loop)):
                outline.add(delivery)
            if calls is not None:
                # A reply's note comes directly after it.
                noted = ModelCallCursor(
                    journals, session, 1, min(last + 1, MAX_SEQ), requests=False
                )
                calls += [call async for call in noted if call.seq <= last]
        except ReplayError as fault:
            return fault
    return None


@run_async
async def _read_request(store: str, session: str, seq: int) -> object:
    async with open_store(store, session) as harness:
        call = await harness.model_call(session, seq)
    if call is None:
        raise click.ClickException(
            f"seq {seq} is no model call; without --request, 'model' marks the seqs that are"
        )
    if call.request is None:
        raise click.ClickException(f"the model call at seq {seq} was stored without its request")
    return call.request


def _print_turns(
    screen: Screen, outline: Outline, wording: Wording, measures: Measures | None
) -> None:
    transcript = outline.transcript
    numbers: Counter[str | None] = Counter()
    # A stack, since sub-agents may nest deeper than Python recurses. Depth -1 is outside turns.
    pending: list[tuple[Part | ModelCall, int]] = [(part, -1) for part in reversed(outline.top())]
    after_turn = False
    while pending:
        part, depth = pending.pop()
        if isinstance(part, TurnNode):
            turn = part.turn
            numbers[turn.loop_id] += 1
            if depth < 0:
                screen.gap()
            title = f"{'Turn' if depth < 0 else 'Sub-agent turn'} {numbers[turn.loop_id]}"
            screen.heading(title, _details(turn, transcript, measures), depth + 1)
            failed = measures.failed_calls(turn) if measures else []
            inside = heapq.merge(outline.inside(part), failed, key=partial(_seq_of, outline))
            pending += [(inner, depth + 1) for inner in reversed([*inside])]
            after_turn = True
            continue
        seq = _seq_of(outline, part)
        lines = [] if isinstance(part, ModelCall) else [*_lines(part, outline, wording)]
        if measures and isinstance(part, Event):
            lines = [measures.timed(part, line) for line in lines]
        for number, line in enumerate([*(measures.of_call(seq) if measures else ()), *lines]):
            if depth < 0 and after_turn:
                screen.gap()
            after_turn = depth >= 0
            screen.line(line, max(depth, 0), None if number else seq)
    if not transcript.turns:
        screen.line(Line("", "(no turns)"))


def _seq_of(outline: Outline, part: Part | ModelCall) -> int:
    """0 for a message of a step that the outline has split."""
    if isinstance(part, (Message, ModelCall)):
        return part.seq if isinstance(part, ModelCall) else 0
    return outline.seq_of(part)


def _lines(part: Event | Message, outline: Outline, wording: Wording) -> Iterable[Line]:
    if isinstance(part, Message):
        return wording.of_message(part)
    if isinstance(part, GateOpened) and part.gate.id in outline.transcript.open_gates:
        return [Line("gate", f"{part.gate.title} (no answer yet)", "yellow")]
    return wording.of_event(part)


def _details(turn: TranscriptTurn, transcript: Transcript, measures: Measures | None) -> str:
    details = [
        loop_name(turn.loop_id, transcript.loops),
        moment(turn.events[0].created_at) if turn.events else "",
        measures.of_turn(turn) if measures else "",
        "a retry" if turn.retry_of else "",
        {"done": "", "running": "unfinished"}.get(turn.status, turn.status),
    ]
    return " · ".join(filter(None, details))


def _print_open_gates(screen: Screen, transcript: Transcript) -> None:
    for gate in transcript.open_gates.values():
        screen.gap()
        asker = loop_name(gate.loop_id, transcript.loops)
        screen.heading("Waiting for an answer", asker, style="bold yellow")
        for line in gate_lines(gate):
            screen.line(line)


def _as_json(
    session_id: str, transcript: Transcript, measures: Measures | None
) -> dict[str, object]:
    turn_fields = ("id", "loop_id", "parent_turn_id", "retry_of", "status", "error", "messages")
    call_fields = ("id", "name", "arguments", "status", "result", "key")
    return {
        "session_id": session_id,
        "last_seq": transcript.last_seq,
        "turns": [
            _pick(turn, turn_fields)
            | {"tool_calls": [_pick(c, call_fields) for c in turn.tool_calls]}
            | (measures.as_json(turn) if measures else {})
            for turn in transcript.turns
        ],
        "open_gates": list(transcript.open_gates.values()),
    }


def _pick(source: object, names: tuple[str, ...]) -> dict[str, object]:
    return {name: getattr(source, name) for name in names}
