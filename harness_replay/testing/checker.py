"""Holds an application's stream consumer to one rule: a fault must not change what it shows."""

import asyncio
import copy
import difflib
import pprint
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol, Self, cast

from harness_replay.adapter.stream import EventStream
from harness_replay.errors import HarnessError
from harness_replay.events.base import Delivery
from harness_replay.testing.faults import Fault, Stage, faults_in, open_stage
from harness_replay.testing.recording import Recording, contents_of, known_seq
from harness_replay.testing.script import script_of

_MAX_DIFF_LINES = 40
_MAX_LINE_CHARS = 200
# Of unequal sizes, so that a reader of batches meets an event at every place in one.
_BATCH_SIZES = (1, 3, 2)


class StreamConsumer(Protocol):
    """The part of an application that turns a stream into what its user sees."""

    @property
    def last_seq(self) -> int:
        """What it would pass to `watch` as `after` if it connected now. At first, 0."""

    async def consume(self, stream: EventStream, /) -> None:
        """Read one connection to its end. Called again after a reconnect."""

    def snapshot(self) -> object:
        """What it shows, as a value that `==` can compare."""


class ConsumerCheckError(HarnessError, AssertionError):
    """A consumer failed `check_consumer`. `seq` is the last one that it got before the fault."""


async def check_consumer(
    recording: Recording,
    make_consumer: Callable[[], StreamConsumer],
    *,
    seqs: Iterable[int] | None = None,
    run_seconds: float = 30.0,
) -> None:
    """Put a new consumer through a hub loss, and another through a reconnect, at every seq.

    Each must show the same as one that met no fault, when it has caught up and at the end.
    Cancelling this leaves nothing behind.
    """
    __tracebackhide__ = True
    if not isinstance(recording, Recording):
        raise TypeError(f"expected a Recording, not {type(recording).__name__}; see Recording.load")
    if not run_seconds > 0:
        raise ValueError("run_seconds must be above zero")
    check = _Check(recording, make_consumer, run_seconds)
    faults = list(faults_in(check.script))
    if seqs is not None:
        wanted = {_public_seq(recording, seq) for seq in seqs}
        if not wanted:
            raise ValueError("seqs is empty, so nothing would be checked")
        faults = [fault for fault in faults if fault.seq in wanted]
    await check.run(faults)


def _public_seq(recording: Recording, seq: int) -> int:
    """To a reader, a fault after a private record is one after the public event before it."""
    known_seq(recording, seq, "one of seqs")
    return max((at for _, at in recording.deliveries if at and at <= seq), default=0)


class _Connection:
    """Hands the consumer what a real stream delivered, and then ends or breaks."""

    def __init__(self, deliveries: list[Delivery], *, breaks: bool) -> None:
        self.unread = deque(deliveries)
        self.breaks = breaks
        self._batches = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delivery:
        await asyncio.sleep(0)
        if self.unread:
            return self.unread.popleft()
        if self.breaks:
            raise _Broken("check_consumer cut the connection")
        raise StopAsyncIteration

    async def next_batch(self) -> list[Delivery]:
        if (first := await anext(self, None)) is None:
            return []
        self._batches += 1
        more = min(_BATCH_SIZES[self._batches % len(_BATCH_SIZES)] - 1, len(self.unread))
        return [first, *(self.unread.popleft() for _ in range(more))]

    async def aclose(self) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass


class _Broken(ConnectionResetError):
    pass


class _MisconductError(Exception):
    """What the consumer did, as the rest of a sentence."""


async def _feed(consumer: StreamConsumer, deliveries: list[Delivery], *, breaks: bool) -> None:
    connection = _Connection(deliveries, breaks=breaks)
    try:
        await consumer.consume(cast(EventStream, connection))
    except* _Broken:
        pass
    if connection.unread:
        event, seq = connection.unread[0]
        unread = event.type if seq is None else f"seq {seq} ({event.type})"
        raise _MisconductError(f"returned before the stream had ended, leaving {unread} unread")


def _position_of(consumer: StreamConsumer) -> int:
    after = consumer.last_seq
    if type(after) is not int or after < 0:
        raise _MisconductError(
            f"has last_seq={after!r}; keep the seq of the last durable event, 0 at first"
        )
    return after


class _Check:
    def __init__(
        self, recording: Recording, make: Callable[[], StreamConsumer], run_seconds: float
    ) -> None:
        self.script = script_of(contents_of(recording).records, tokens=True)
        self._recording = recording
        self._make = make
        self._run_seconds = run_seconds
        self._expected: dict[int, object] = {}

    async def run(self, faults: list[Fault]) -> None:
        __tracebackhide__ = True
        end = len(self.script)
        places = sorted({end, *(fault.back for fault in faults)})
        blank = copy.deepcopy(self._make().snapshot())
        for place in places:
            self._expected[place], _ = await self._snapshot(None, place)
        again, _ = await self._snapshot(None, end)
        if again != self._expected[end]:
            raise self._failure(
                None,
                "shows something else each time, so nothing can be compared; make a new consumer "
                "in each call, and keep clocks and objects without == out of its snapshot",
                _difference(self._expected[end], again),
            )
        if all(snapshot == blank for snapshot in self._expected.values()):
            raise self._failure(None, "never changes its snapshot, so nothing would be checked")
        for fault in faults:
            for place in sorted({fault.back, end}):
                got, resumed = await self._snapshot(fault, place)
                if got != self._expected[place]:
                    problem = f"{resumed}differs at {self._name(place)} from one that met no fault"
                    raise self._failure(fault, problem, _difference(self._expected[place], got))

    async def _snapshot(self, fault: Fault | None, end: int) -> tuple[object, str]:
        """What a new consumer shows at a place, and words for how it resumed."""
        __tracebackhide__ = True
        consumer, resumed = self._make(), ""
        try:
            async with (
                asyncio.timeout(self._run_seconds) as limit,
                open_stage(self._recording, self.script) as stage,
            ):
                stall = fault
                if fault is not None and fault.kind == "reconnect":
                    await self._go_away(consumer, stage, fault)
                    stall, resumed = None, f"resumed with last_seq={consumer.last_seq!r} and "
                deliveries = await stage.read(_position_of(consumer), end, stall)
                await _feed(consumer, deliveries, breaks=False)
            return copy.deepcopy(consumer.snapshot()), resumed
        except _MisconductError as error:
            raise self._failure(fault, str(error)) from None
        except Exception as error:
            late = limit.expired()
            problem = f"took over {self._run_seconds:g} s" if late else f"failed with {error!r}"
            raise self._failure(fault, resumed + problem) from error

    @staticmethod
    async def _go_away(consumer: StreamConsumer, stage: Stage, fault: Fault) -> None:
        sent = await stage.read(_position_of(consumer), fault.away)
        # The cut may fall inside the last batch.
        arrived = [delivery for delivery in sent if (delivery.seq or 0) <= fault.seq]
        await _feed(consumer, arrived, breaks=True)
        await stage.skip_to(fault.back)

    def _name(self, place: int) -> str:
        batch, token, step_seq = self.script[max(place, 1) - 1]
        return f"the tokens before seq {step_seq}" if token else f"seq {batch[-1].seq}"

    def _failure(self, fault: Fault | None, problem: str, diff: str = "") -> ConsumerCheckError:
        occasion = "with no fault" if fault is None else f"on {fault.description}"
        return ConsumerCheckError(
            f"{occasion}, the consumer {problem}" + (f":\n{diff}" if diff else ""),
            session_id=self._recording.session_id,
            seq=None if fault is None else fault.seq,
        )


def _difference(expected: object, got: object) -> str:
    sides = [pprint.pformat(value, sort_dicts=False).splitlines() for value in (expected, got)]
    lines = list(difflib.unified_diff(sides[0], sides[1], "expected", "got", lineterm=""))
    if not lines:
        return "The two snapshots print alike, but are not equal."
    shown = [line[:_MAX_LINE_CHARS] for line in lines[:_MAX_DIFF_LINES]]
    return "\n".join(shown + ["…"] * (len(lines) > _MAX_DIFF_LINES))
