"""`tail`: a session, live."""

import sys

import click

from harness_replay._ids import loop_to_read, session_id_text
from harness_replay.cli.common import (
    SEQ,
    json_option,
    loop_option,
    open_store,
    print_json,
    run_async,
)
from harness_replay.cli.lines import Line, Wording, gate_lines, loop_name, moment
from harness_replay.cli.screen import Screen
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event, event_body
from harness_replay.events.drafts import (
    ENDS_DRAFTS,
    Draft,
    DraftKey,
    draft_key,
    ends_draft,
    unseen_part,
)
from harness_replay.harness import journals_of

RECENT_RECORDS = 100

_TITLES: dict[type[Event], str] = {ev.TurnStarted: "Turn", ev.TurnQueued: "Turn, queued"}


@click.command()
@click.argument("store")
@click.argument("session")
@click.option(
    "--from",
    "first",
    type=SEQ,
    metavar="SEQ",
    help=f"Start at this seq.  [default: the last {RECENT_RECORDS} records]",
)
@loop_option
@click.option("--wait", is_flag=True, help="Wait for a session that does not exist yet.")
@click.option("--recover", is_flag=True, help="If the writer dies, close or pause its turn.")
@json_option
@run_async
async def tail(
    store: str,
    session: str,
    first: int | None,
    loop: str | None,
    wait: bool,
    recover: bool,
    as_json: bool,
) -> None:
    """Follow a session's events and tokens until Ctrl-C."""
    show = _print_as_json if as_json else _LiveView().show
    session, loop = session_id_text(session), loop_to_read(loop)
    async with open_store(store, None if wait else session, write=recover) as harness:
        if first is None:
            # Not `store.tip`, which would raise at a damaged end before the intact events show.
            first = (await journals_of(harness).reader.snapshot(session)).tip - RECENT_RECORDS + 1
        async with harness.watch(session, after=max(first - 1, 0)) as stream:
            async for delivery in stream:
                if loop is None or delivery.event.loop_id in (None, loop):
                    show(delivery)


def _print_as_json(delivery: Delivery) -> None:
    event, seq = delivery
    body = event_body(event)
    print_json(
        {"seq": seq, "kind": "event", "type": event.type, "id": event.event_id, "body": body}
    )


class _LiveView:
    """Events in the order of arrival. Text that came as tokens is not repeated by its step."""

    def __init__(self) -> None:
        self._screen = Screen()
        self._wording = Wording(full=False)
        self._loops: dict[str, ev.LoopStarted] = {}
        self._drafts: dict[DraftKey, Draft] = {}
        self._streaming: DraftKey | None = None
        self._turn_id: str | None = None

    def show(self, delivery: Delivery) -> None:
        event = delivery.event
        if isinstance(event, ev.LoopStarted) and event.loop_id is not None:
            self._loops[event.loop_id] = event
        if isinstance(event, ev.TokenDelta):
            self._show_token(event)
        elif lines := self._lines(event):
            self._enter_turn(event)
            for line in lines:
                self._screen.line(line, self._depth(event))
        sys.stdout.flush()

    def _lines(self, event: Event) -> list[Line]:
        if isinstance(event, ev.GateOpened):
            return list(gate_lines(event.gate))
        if isinstance(event, ev.TurnDone):
            lines = [Line("turn", "done")]
        else:
            lines = list(self._wording.of_event(event))
        if isinstance(event, ENDS_DRAFTS):
            self._screen.end_stream()
            for key in [key for key in self._drafts if ends_draft(event, key)]:
                shown = self._drafts.pop(key).text
                if key[3] == "thinking":
                    lines = [line for line in lines if line.label != "thinking"]
                elif shown == "".join(line.text for line in lines if line.label == "assistant"):
                    lines = [line for line in lines if line.label != "assistant"]
        return lines

    def _show_token(self, delta: ev.TokenDelta) -> None:
        key = draft_key(delta)
        draft = self._drafts.setdefault(key, Draft())
        if unseen := unseen_part(delta, draft.chars):
            draft.add(unseen.text)
            self._enter_turn(delta)
            line = Line("assistant", unseen.text, "bold green")
            if delta.channel == "thinking":
                line = Line("thinking", unseen.text)
            self._screen.stream(line, self._depth(delta), goes_on=key == self._streaming)
            self._streaming = key

    def _enter_turn(self, event: Event) -> None:
        """Name the turn whenever it changes, since several may run at once."""
        if event.turn_id is None or event.turn_id == self._turn_id:
            return
        self._turn_id = None if isinstance(event, ev.TurnQueued) else event.turn_id
        self._screen.gap()
        title = _TITLES.get(type(event), "Turn, continued")
        details = (loop_name(event.loop_id, self._loops), moment(event.created_at))
        self._screen.heading(title, " · ".join(filter(None, details)), self._depth(event))

    def _depth(self, event: Event) -> int:
        loop = self._loops.get(event.loop_id or "")
        return 1 if loop is not None and loop.parent_loop_id is not None else 0
