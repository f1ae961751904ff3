"""One turn's model calls, tools, sub-agents and waits as bars on a line of time."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from harness_replay.events.model_calls import Usage
from harness_replay.events.pairing import CallNode
from harness_replay.events.tool_calls import state_after
from harness_replay.events.turns import TurnNode
from harness_replay.web.viewer import values
from harness_replay.web.viewer.picture import Picture, seconds_between

MAX_BARS = 2000
_MAX_DEPTH = 30
# Waits together take at most this much of the width, beside 1 for the work. One wait of an hour
# would leave nothing to see of the rest.
_WAIT_SHARE = 0.35


class _Bar(NamedTuple):
    kind: str
    name: str
    state: str
    depth: int
    seq: int
    start: datetime
    # None while it goes on.
    end: datetime | None
    usage: Usage | None = None


def timeline_of(picture: Picture, node: TurnNode, now: datetime) -> dict[str, Any]:
    calls: defaultdict[TurnNode, list[CallNode]] = defaultdict(list)
    for call, marks in picture.calls.items():
        calls[marks.node].append(call)
    bars = list(_bars(picture, calls, node, 0))
    began, ended = picture.began.get(node), picture.ended.get(node)
    start, end = began.time if began else now, ended.time if ended else now
    spans = [(bar.start.timestamp(), max(bar.start, bar.end or end).timestamp()) for bar in bars]
    scale = _Scale(bars, spans, start.timestamp(), end.timestamp())
    totals: defaultdict[str, float] = defaultdict(float)
    for bar, (first, last) in zip(bars, spans, strict=True):
        totals[bar.kind] += last - first
    counts = Counter(bar.kind for bar in bars)
    return {
        "seconds": seconds_between(start, end),
        "usage": picture.usage_of(node),
        "totals": {kind: {"count": counts[kind], "seconds": totals[kind]} for kind in counts},
        "shortened": scale.shortened,
        "left_out": max(len(bars) - MAX_BARS, 0),
        "bars": [
            {
                **bar._asdict(),
                "seconds": last - first,
                "from": scale.place_of(first),
                "to": scale.place_of(last),
            }
            for bar, (first, last) in zip(bars[:MAX_BARS], spans, strict=False)
        ],
    }


def _bars(
    picture: Picture, calls: dict[TurnNode, list[CallNode]], node: TurnNode, depth: int
) -> Iterator[_Bar]:
    """In the order of their starts, with a sub-agent's own bars directly under it."""
    groups = [[bar] for bar in _own_bars(picture, calls[node], node, depth)]
    for child in node.children if depth < _MAX_DEPTH else ():
        began, ended = picture.began[child], picture.ended.get(child)
        name, usage = picture.name_of(child), picture.usage_of(child)
        end = ended and ended.time
        bar = _Bar("agent", name, child.turn.status, depth, began.seq, began.time, end, usage)
        groups.append([bar, *_bars(picture, calls, child, depth + 1)])
    for group in sorted(groups, key=lambda bars: (bars[0].start, bars[0].seq)):
        yield from group


def _own_bars(
    picture: Picture, calls: list[CallNode], node: TurnNode, depth: int
) -> Iterator[_Bar]:
    for attempt in picture.models[node.turn.id]:
        note, end = attempt.note, attempt.noted.time
        state = "done" if note.error is None else "interrupted" if note.cut_off else "failed"
        start = note.started_at.astimezone()
        yield _Bar(
            "model", note.model or "model", state, depth, attempt.seq, start, end, note.usage
        )
    for call in calls:
        attempts = picture.calls[call].attempts
        for attempt_number, (first, last) in enumerate(attempts, 1):
            state = call.call.state if attempt_number == len(attempts) else "run again"
            name = call.call.name
            yield _Bar("tool", name, state, depth, first.seq, first.time, last and last.time)
    for gate, opened in picture.waits[node]:
        answer = picture.machine.answers.get(gate.id)
        state = "waiting" if answer is None else answer.action or state_after(answer)
        name, closed = values.preview(gate.title), answer.created_at if answer else None
        yield _Bar("wait", name, state, depth, opened.seq, opened.time, closed)


class _Scale:
    """From a time to a place between 0 and 1."""

    def __init__(
        self, bars: list[_Bar], spans: list[tuple[float, float]], start: float, end: float
    ) -> None:
        self._times = sorted({start, end, *(time for span in spans for time in span)})
        working: Counter[float] = Counter()
        waiting: Counter[float] = Counter()
        for bar, (first, last) in zip(bars, spans, strict=True):
            if bar.kind != "agent":
                changes = waiting if bar.kind == "wait" else working
                changes[first] += 1
                changes[last] -= 1
        stretches = [
            (later - time, waits > 0 and works == 0)
            for (time, later), waits, works in zip(
                pairwise(self._times),
                accumulate(waiting[time] for time in self._times),
                accumulate(working[time] for time in self._times),
                strict=False,
            )
        ]
        waited = sum(length for length, only_waits in stretches if only_waits)
        allowed = _WAIT_SHARE * (self._times[-1] - self._times[0] - waited)
        self.shortened = waited > allowed > 0
        factor = allowed / waited if self.shortened else 1
        lengths = (length * factor if only_waits else length for length, only_waits in stretches)
        self._places = [0, *accumulate(lengths)]

    def place_of(self, time: float) -> float:
        return round(self._places[bisect_left(self._times, time)] / (self._places[-1] or 1), 5)
