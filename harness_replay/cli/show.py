"""`show`: a session's transcript."""

from collections import Counter
from collections.abc import Iterable

import click

from harness_replay.cli.common import (
    json_option,
    loop_option,
    open_store,
    print_json,
    run_async,
)
from harness_replay.cli.lines import Line, Wording, gate_lines, loop_name, moment
from harness_replay.cli.screen import Screen
from harness_replay.errors import ReplayError
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.events.outline import Outline
from harness_replay.events.transcript import Transcript
from harness_replay.events.turns import TranscriptTurn, TurnNode
from harness_replay.events.types import GateOpened


@click.command()
@click.argument("store")
@click.argument("session")
@loop_option
@click.option("--full", is_flag=True, help="Cut nothing short, and show bookkeeping events too.")
@json_option
def show(store: str, session: str, loop: str | None, full: bool, as_json: bool) -> None:
    """Print a session's conversation, ending at its open gates."""
    outline = Outline()
    # Printed outside the event loop, where Ctrl-C takes effect at once.
    fault = _read(store, session, loop, outline)
    if as_json:
        print_json(_as_json(session, outline.transcript))
    else:
        screen = Screen()
        screen.heading(f"Session {session}")
        _print_turns(screen, outline, Wording(full=full))
        if fault is None:  # Otherwise an answer may lie beyond the damage.
            _print_open_gates(screen, outline.transcript)
    if fault is not None:
        raise fault


@run_async
async def _read(store: str, session: str, loop: str | None, outline: Outline) -> ReplayError | None:
    async with open_store(store, session) as harness:
        try:
            async for delivery in harness.history(session, loop_id=loop):
                outline.add(delivery)
        except ReplayError as fault:
            return fault
    return None


def _print_turns(screen: Screen, outline: Outline, wording: Wording) -> None:
    transcript = outline.transcript
    numbers: Counter[str | None] = Counter()
    # A stack, since sub-agents may nest deeper than Python recurses. Depth -1 is outside turns.
    pending = [(part, -1) for part in reversed(outline.top())]
    after_turn = False
    while pending:
        part, depth = pending.pop()
        if isinstance(part, TurnNode):
            turn = part.turn
            numbers[turn.loop_id] += 1
            if depth < 0:
                screen.gap()
            title = f"{'Turn' if depth < 0 else 'Sub-agent turn'} {numbers[turn.loop_id]}"
            screen.heading(title, _details(turn, transcript), depth + 1)
            pending += [(inner, depth + 1) for inner in reversed(outline.inside(part))]
            after_turn = True
            continue
        for line in _lines(part, outline, wording):
            if depth < 0 and after_turn:
                screen.gap()
            after_turn = depth >= 0
            screen.line(line, max(depth, 0))
    if not transcript.turns:
        screen.line(Line("", "(no turns)"))


def _lines(part: Event | Message, outline: Outline, wording: Wording) -> Iterable[Line]:
    if isinstance(part, Message):
        return wording.of_message(part)
    if isinstance(part, GateOpened) and part.gate.id in outline.transcript.open_gates:
        return [Line("gate", f"{part.gate.title} (no answer yet)", "yellow")]
    return wording.of_event(part)


def _details(turn: TranscriptTurn, transcript: Transcript) -> str:
    details = [
        loop_name(turn.loop_id, transcript.loops),
        moment(turn.events[0].created_at) if turn.events else "",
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


def _as_json(session_id: str, transcript: Transcript) -> dict[str, object]:
    turn_fields = ("id", "loop_id", "parent_turn_id", "retry_of", "status", "error", "messages")
    call_fields = ("id", "name", "arguments", "status", "result", "key")
    return {
        "session_id": session_id,
        "last_seq": transcript.last_seq,
        "turns": [
            _pick(turn, turn_fields)
            | {"tool_calls": [_pick(c, call_fields) for c in turn.tool_calls]}
            for turn in transcript.turns
        ],
        "open_gates": list(transcript.open_gates.values()),
    }


def _pick(source: object, names: tuple[str, ...]) -> dict[str, object]:
    return {name: getattr(source, name) for name in names}
