"""A stretch of a session, with all else that the state machine needs to be right about it.

That is what lies between the starts of the stretch's turns and the seq as of which it is shown. So
the cost grows with the length of those turns and the distance from the end, and not with the
length of the journal. Nothing is kept between requests, so nothing outlives a redaction.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from harness_replay.errors import ReplayError, SessionDeletedError, SessionNotFoundError
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event
from harness_replay.events.model_calls import call_noted_in
from harness_replay.journal.dialect import NATIVE
from harness_replay.journal.records import Label
from harness_replay.journal.store import Journals
from harness_replay.session import listing
from harness_replay.web.frames import event_json
from harness_replay.web.viewer.slimming import TOPICS, slimmed
from harness_replay.web.viewer.walks import Walks

# How far back a window may reach in order to begin with a turn's start.
_SLACK_EVENTS = 200
# So many events after a window count whatever their turn: one may hold an earlier call's result.
_NEARBY_EVENTS = 500
_BUILT_IN = frozenset(ev.BUILT_IN)
_BUILT_IN_NAMES = frozenset(cls.__name__ for cls in ev.BUILT_IN)


class Wish(NamedTuple):
    """`back` public events up to the seq `around`, and `forward` after it, as of the seq `at`."""

    at: int | None
    around: int | None
    back: int
    forward: int
    max_bytes: int
    internal: bool
    # Where the page has met damage before.
    damaged: int | None = None


@dataclass
class Window:
    info: listing.SessionInfo
    # The last public seq, and the one as of which this is.
    end: int
    at: int
    shown: list[Delivery] = field(default_factory=list)
    before: list[Delivery] = field(default_factory=list)
    after: list[Delivery] = field(default_factory=list)
    earlier: bool = False
    later: bool = False
    # All that were open at `at`, wherever they opened.
    gates: dict[str, ev.Gate] = field(default_factory=dict)
    damage: ReplayError | None = None
    # A turn is open and not paused, and nobody holds the lease.
    writer_died: bool = False
    # A turn is open or queued now.
    busy: bool = False


async def read_window(journals: Journals, session_id: str, wish: Wish) -> Window:
    found = await _existing(journals, session_id)
    snapshot = await journals.reader.snapshot(session_id)
    walks = Walks(journals, session_id, snapshot, internal=wish.internal)
    tip, end = min(found.state.seq, snapshot.tip), found.state.head
    at = end if wish.at is None else min(wish.at, end)
    window = Window(await listing.info_of(journals, found), end, at, gates=dict(found.state.gates))

    window.busy = bool(found.state.turns or found.state.queue)
    window.writer_died = at == end and found.state.mid_turn and not found.head.held

    await _read_shown(walks, window, wish)
    family = await _read_before(walks, window, loops_tell=journals.reader.dialect is not NATIVE)
    closed_since = await _read_after(walks, window, family, tip)
    if not window.later:  # Open gates are added only where a window reaches its end.
        await _find_gates(walks, window, closed_since)

    for seq in filter(None, (*found.head.damage_met_at[:1], wish.damaged)):
        async for _ in walks.forwards(seq, min(seq, tip)):
            pass
    window.damage = walks.damage or found.damage
    return window


async def _existing(journals: Journals, session_id: str) -> listing.Found:
    for found in [each async for each in listing.look_at(journals, [session_id])]:
        return found
    head = (await journals.reader.heads([session_id])).get(session_id)
    if head is not None and head.deleted:
        raise SessionDeletedError(f"session {session_id!r} was deleted", session_id=session_id)
    raise SessionNotFoundError(f"there is no session {session_id!r}", session_id=session_id)


def _is_public(delivery: Delivery) -> bool:
    return delivery.event.visibility == "public"


async def _read_shown(walks: Walks, window: Window, wish: Wish) -> None:
    around = window.at if wish.around is None else min(wish.around, window.at)
    shown, window.earlier = await _take(walks.backwards(around), wish.back, wish.max_bytes, True)
    # A session opens at what is intact before the damage, and not at a few events after it.
    while wish.around is None and not window.earlier and (damage := walks.damage) and damage.seq:
        if damage.seq > around or sum(map(_is_public, shown)) >= wish.back:
            break
        around = damage.seq - 1
        shown, window.earlier = await _take(
            walks.backwards(around), wish.back, wish.max_bytes, True
        )
    rest, window.later = await _take(
        walks.forwards(around + 1, window.at), wish.forward, wish.max_bytes, False
    )
    window.shown = shown[::-1] + rest


async def _take(
    walk: AsyncGenerator[Delivery, None], count: int, room: int, to_turn_start: bool
) -> tuple[list[Delivery], bool]:
    """Deliveries in the walk's order, and whether it has more."""
    taken: list[Delivery] = []
    public, enough = 0, None
    async with aclosing(walk):
        async for event, seq in walk:
            delivery = Delivery(slimmed(event, shown=True), seq)
            room -= len(event_json(*delivery))
            if _is_public(delivery):
                if public == count:
                    enough = len(taken)
                if enough is not None:
                    if not (to_turn_start and count) or _begins_turn(taken):
                        return taken, True
                    if public >= count + _SLACK_EVENTS:
                        return taken[:enough], True
                if room < 0 and public:
                    return taken, True
                public += 1
            taken.append(delivery)
    return taken, False


def _begins_turn(newest_first: list[Delivery]) -> bool:
    event = next(filter(_is_public, reversed(newest_first))).event
    return isinstance(event, ev.TurnStarted) and event.parent_turn_id is None


def _bears_on_others(event: Event) -> bool:
    """Whether it can change how other events show."""
    return type(event) in _BUILT_IN and (
        type(event) is not ev.InternalNote or event.topic in TOPICS
    )


def _label_bears(label: Label) -> bool:
    return label.type in _BUILT_IN_NAMES and label.topic in (None, *TOPICS)


async def _read_after(walks: Walks, window: Window, family: set[str | None], tip: int) -> set[str]:
    """Takes back the gates that opened after `at`. Gives those that were open then, and closed."""
    closed_since: set[str] = set()
    first = (window.shown[-1].seq or 0) + 1 if window.shown else window.at + 1
    opened_since: set[str] = set()
    reached = first

    def wants(label: Label) -> bool:
        if label.type.startswith(("Gate", "Turn", "Messages")):
            return True
        related = label.turn_id in family or len(window.after) < _NEARBY_EVENTS
        return related and reached <= window.at and _label_bears(label)

    async for event, seq in walks.forwards(first, tip, wants):
        reached = seq or 0
        if reached > window.at:
            if type(event) is ev.GateOpened:
                opened_since.add(event.gate.id)
                window.gates.pop(event.gate.id, None)
            elif type(event) is ev.GateResolved and event.gate_id not in opened_since:
                closed_since.add(event.gate_id)
            # A model call's note is stored directly after its reply, and belongs to it.
            elif reached == window.at + 1 and (call := call_noted_in(event)) and not call.error:
                window.after.append(Delivery(slimmed(event, shown=False), seq))
            continue
        if isinstance(event, ev.TurnStarted) and family & {event.parent_turn_id, event.retry_of}:
            family.add(event.turn_id)
        counts = (
            len(window.after) < _NEARBY_EVENTS
            or event.turn_id in family
            or isinstance(event, (ev.MessagesRetracted, ev.LoopStarted, ev.GateResolved))
        )
        if counts and _bears_on_others(event):
            window.after.append(Delivery(slimmed(event, shown=False), seq))
    return closed_since


class _Beginnings:
    """The turns and loops whose starts a backward walk has still to meet."""

    def __init__(self, *, loops_tell: bool) -> None:
        # In the Go harness's journals, only its loop marks a sub-agent's turn.
        self._loops_tell = loops_tell
        self._met: set[tuple[str, str | None]] = set()
        self.missing: set[tuple[str, str | None]] = set()
        self.turn_ids: set[str | None] = set()

    def take(self, event: Event, *, shown: bool) -> None:
        turn, loop = ("turn", event.turn_id), ("loop", event.loop_id)
        # There, the turn that runs a sub-agent is whichever was open in the loop above.
        if shown or (self._loops_tell and loop in self.missing):
            self._need(turn)
            if self._loops_tell:
                self._need(loop)
        if isinstance(event, (ev.TurnStarted, ev.TurnQueued)):
            if turn in self.missing:
                self._need(("turn", event.retry_of))
                if isinstance(event, ev.TurnStarted) and event.parent_turn_id is not None:
                    self._need(("turn", event.parent_turn_id))
                    self._need(loop)
            self._meet(turn)
        elif isinstance(event, ev.LoopStarted):
            if loop in self.missing and self._loops_tell:
                self._need(("loop", event.parent_loop_id))
            self._meet(loop)

    def _need(self, name: tuple[str, str | None]) -> None:
        kind, id_ = name
        if id_ is not None and kind == "turn":
            self.turn_ids.add(id_)
        if id_ is not None and name not in self._met:
            self.missing.add(name)

    def _meet(self, name: tuple[str, str | None]) -> None:
        self._met.add(name)
        self.missing.discard(name)


async def _read_before(walks: Walks, window: Window, *, loops_tell: bool) -> set[str | None]:
    """Gives the ids of the window's turns, and of those that they are part of or retry."""
    beginnings = _Beginnings(loops_tell=loops_tell)
    for delivery in filter(_is_public, reversed(window.shown)):
        beginnings.take(delivery.event, shown=True)
    if beginnings.missing:
        async with aclosing(walks.backwards(_before(window), _label_bears)) as walk:
            async for event, seq in walk:
                if _bears_on_others(event):
                    queued = type(event) is ev.TurnQueued  # While it waits, it shows at the end.
                    window.before.append(Delivery(slimmed(event, shown=queued), seq))
                if event.visibility == "public":
                    beginnings.take(event, shown=False)
                if not beginnings.missing:
                    break
        window.before.reverse()
    return beginnings.turn_ids


async def _find_gates(walks: Walks, window: Window, gate_ids: set[str]) -> None:
    def take(event: Event) -> None:
        if type(event) is ev.GateOpened and event.gate.id in gate_ids:
            gate_ids.remove(event.gate.id)
            window.gates[event.gate.id] = event.gate

    for event, _ in (*window.before, *window.shown):
        take(event)
    if gate_ids:
        walk = walks.backwards(_before(window), lambda label: label.type == "GateOpened")
        async with aclosing(walk):
            async for event, _ in walk:
                take(event)
                if not gate_ids:
                    return


def _before(window: Window) -> int:
    return (window.shown[0].seq or 0) - 1 if window.shown else 0
