"""Each target feeds bytes to one parser through the code that uses it. Only typed errors may come
out, and only for the reasons that they stand for.

An input's first byte holds options. With SEAL, the rest gets valid checksums and framing before
it is read, so that mutations reach the decoders and folds behind those.
"""

import asyncio
import contextlib
import hashlib
import io
import logging
import re
import shutil
import sqlite3
import zlib
from collections import Counter
from unittest import mock

import msgspec

import harness_replay as hr
from harness_replay.backends.files.relay import _Link
from harness_replay.journal.encoding import CODEC_ERRORS
from harness_replay.operations import export_session, fork_session, import_session, salvage_session
from harness_replay.testing import DivergenceError, Recording, pacing
from tests.fuzz import samples
from tests.fuzz.samples import SESSION
from tests.looprig import stores
from tests.support.events import EVENTS, Note, collect, records, until
from tests.testing.agents import Shop, record_refunds

SEAL, KEEP_UNKNOWN, OFFLOAD = 1, 2, 4

_CLOSING = re.compile(rb'(.*,"crc":")[0-9a-f]{8}"}', re.DOTALL)
_ID = re.compile(rb'"(?:event_)?id": ?"([^"\\]*)"')
_EXPECTED_CAUSES = (hr.HarnessError, OSError, sqlite3.Error, *CODEC_ERRORS, type(None))


class Target:
    """`await setup()` gives the first inputs, and `await feed(data)` tries one."""

    def __init__(self, directory):
        self.directory = directory
        self.outcomes = Counter()
        self.closing = contextlib.AsyncExitStack()

    async def feed(self, data):
        with _no_logged_errors():
            await self.read(data[0] if data else 0, data[1:])

    async def connect(self, target):
        """A harness for each value of the option KEEP_UNKNOWN."""
        return {
            option: await self.closing.enter_async_context(
                hr.connect(target, events=EVENTS, unknown=unknown)
            )
            for option, unknown in ((0, "raise"), (KEEP_UNKNOWN, "keep"))
        }

    async def attempt(self, work):
        """The result, or None after a typed error."""
        try:
            return await work
        except hr.HarnessError as error:
            if not self.is_expected(error):
                raise
            self.outcomes[type(error).__name__] += 1
            return None

    def is_expected(self, error):
        # A cursor wraps even a bug of ours in a typed error.
        wrapped = "cannot be read (" in str(error) and not isinstance(error.__cause__, OSError)
        return not wrapped and isinstance(error.__cause__, _EXPECTED_CAUSES)

    async def read_every_way(self, harness, session_id):
        """Gives the records, if they are all readable."""
        stored = await self.attempt(records(harness, session_id))
        history = await self.attempt(collect(harness.history(session_id)))
        if stored is not None:
            self.outcomes["read whole"] += 1
            assert [seq for _, seq in stored] == list(range(1, len(stored) + 1))
            events = [(r.event, seq) for r, seq in stored if isinstance(r, hr.EventRecord)]
            public = [(e.type, seq) for e, seq in events if e.visibility == "public"]
            assert [(event.type, seq) for event, seq in history] == public
        await self.attempt(collect(harness.history(session_id, after=3, loop_id="main")))
        await self.attempt(harness.latest(session_id, 2))
        if transcript := await self.attempt(harness.transcript(session_id)):
            for loop_id in {turn.loop_id for turn in transcript.turns}:
                transcript.messages(loop_id)
        await self.attempt(harness.sessions())
        await self.attempt(harness.open_gates())
        await self.attempt(harness.resumable_turns())
        return stored

    async def write_on(self, harness, session_id):
        """Recover, answer, resume and append, as an application would."""
        async with harness.session(session_id) as session:
            for gate in session.open_gates:
                if gate.actions:
                    await self.attempt(session.answer(gate.id, gate.actions[0], text=""))
            await self.attempt(self._resume(session))
            note = Note()
            return note.event_id, await session.publish(note)

    async def _resume(self, session):
        async with session.resume() as turn:
            await turn.history()
            await self.attempt(turn.once("lookup", samples.lookup, 7))
            await self.attempt(turn.step("Again", key="intro"))


class Journal(Target):
    async def setup(self):
        self._store = self.directory / "store"
        self._harnesses = await self.connect(self._store)
        self._journal = self._store / "sessions" / f"{SESSION}.jsonl"
        await samples.record_session(self._harnesses[0])
        return _starts_of(self._journal.read_bytes(), (0, SEAL, SEAL | KEEP_UNKNOWN | OFFLOAD))

    async def read(self, options, data):
        for name in ("cache", "blobs"):
            shutil.rmtree(self._store / name, ignore_errors=True)
        data = self._sealed(options, data) if options & SEAL else data
        self._journal.write_bytes(data)
        harness = self._harnesses[options & KEEP_UNKNOWN]
        stored = await self.read_every_way(harness, SESSION)
        async with hr.connect("memory:", unknown="keep") as elsewhere:
            if await self.attempt(salvage_session(harness, SESSION, "new", target=elsewhere)):
                await records(elsewhere, "new")
        written = await self.attempt(self.write_on(harness, SESSION))
        if written and stored is not None:
            *earlier, (last, seq) = await records(harness, SESSION)
            assert (last.id, seq) == written
            assert len(earlier) > len(stored)
            kept = data.split(b"\n")[: len(stored) + 1] if stored else []
            assert self._journal.read_bytes().startswith(b"\n".join(kept))

    def _sealed(self, options, data):
        sealed, *lines, rest = b"", *data.split(b"\n")
        for number, line in enumerate(lines):
            if options & OFFLOAD and number % 4 == 3:
                line = self._offloaded(number, line)
            if match := _CLOSING.fullmatch(line):
                line = b'%b%08x"}' % (match[1], zlib.crc32(sealed + match[1]))
            sealed += line + b"\n"
        return sealed + rest

    def _offloaded(self, seq, line):
        digest, record_id = hashlib.sha256(line).hexdigest(), _id_in(line)
        (self._store / "blobs" / SESSION).mkdir(parents=True, exist_ok=True)
        (self._store / "blobs" / SESSION / digest).write_bytes(line)
        body = {"size": len(line), "sha256": digest}
        pointer = {"seq": seq, "kind": "blob", "id": record_id, "body": body, "end": True}
        return msgspec.json.encode(pointer | {"crc": "0" * 8})


class Looprig(Target):
    """Sealed, an input is lines of a kind, a space and a body."""

    async def setup(self):
        self._go = stores.GoStore(self.directory / "go")
        bodies = samples.go_bodies()
        framed = self._sealed(0, bodies)
        return [b"\0" + framed, *_starts_of(bodies, (SEAL, SEAL | KEEP_UNKNOWN | OFFLOAD))]

    async def read(self, options, data):
        shutil.rmtree(self._go.root / "blobs", ignore_errors=True)
        self._go.ledger.write_bytes(self._sealed(options, data) if options & SEAL else data)
        unknown = "keep" if options & KEEP_UNKNOWN else "raise"
        async with hr.connect(self._go.target, unknown=unknown) as harness:
            await self.read_every_way(harness, stores.SESSION)

    def _sealed(self, options, data):
        frames = []
        for seq, line in enumerate(data.splitlines(), 1):
            kind, space, body = line.partition(b" ")
            payload = stores.envelope(kind.decode("latin-1"), "id", body) if space else line
            if options & OFFLOAD and seq % 4 == 3:
                payload = self._go.offload(payload, outer_id="id")
            frames.append(stores.frame(seq, payload))
        return b"".join(frames)


class Import(Target):
    """Sealed, an input gets its seqs, ids and count put right."""

    async def setup(self):
        export = io.BytesIO()
        async with hr.connect("memory:", events=EVENTS) as harness:
            await samples.record_session(harness)
            await export_session(harness, SESSION, export)
        whole = export.getvalue()
        records_only = whole[: whole.rindex(b"\n", 0, -1) + 1]
        return [b"\0" + whole, *_starts_of(records_only, (SEAL, SEAL | KEEP_UNKNOWN | OFFLOAD))]

    async def read(self, options, data):
        export = io.BytesIO(self._sealed(data) if options & SEAL else data)
        unknown = "keep" if options & KEEP_UNKNOWN else "raise"
        rename = {"session_id": "renamed"} if options & OFFLOAD else {}
        limits = hr.Limits(offload_bytes=400) if options & OFFLOAD else None
        async with hr.connect("memory:", events=EVENTS, unknown=unknown, limits=limits) as harness:
            session_id = await self.attempt(import_session(harness, export, **rename))
            if session_id is None:
                assert await harness.sessions() == []
            else:
                assert await self.read_every_way(harness, session_id) is not None
                await self.attempt(self.write_on(harness, session_id))

    def _sealed(self, data):
        header, *lines = data.splitlines() or [b""]
        for seq, line in enumerate(lines, 1):
            line = re.sub(rb'^{"seq":\d+', b'{"seq":%d' % seq, line)
            if len(ids := _ID.findall(line)) > 1:
                line = line.replace(ids[0], ids[1], 1)
            lines[seq - 1] = line if seq < len(lines) else line[:-1] + b',"end":true}'
        return b"\n".join([header, *lines, b'{"records":%d}' % len(lines)])


class Recorded(Import):
    """An export with requests, a queue and a title, for all that reads their notes."""

    async def setup(self):
        export = io.BytesIO()
        async with hr.connect("memory:") as harness:
            await record_refunds(harness, SESSION)
            await harness.update_session(SESSION, title="Refund", owner="ada", metadata={"a": 1})
            await harness.send(SESSION, "Later", by="ada", context={"tenant": 7})
            await export_session(harness, SESSION, export)
        whole = export.getvalue()
        return _starts_of(whole[: whole.rindex(b"\n", 0, -1) + 1], (SEAL, SEAL | OFFLOAD))

    async def read_every_way(self, harness, session_id):
        stored = await super().read_every_way(harness, session_id)
        await self.attempt(self._requests(harness, session_id))
        await self.attempt(harness.search("order"))
        await self.attempt(fork_session(harness, session_id, "fork", at_seq=len(stored) // 2 + 1))
        recording = await Recording.capture(harness, session_id)
        with mock.patch.object(pacing, "IDLE_SECONDS", 0.01):
            await self.attempt(self._rerun(recording))
        return stored

    async def _requests(self, harness, session_id):
        return [call.request async for call in harness.model_calls(session_id)]

    async def _rerun(self, recording):
        with contextlib.suppress(DivergenceError):  # Its cause is whatever the agent raised.
            await recording.rerun(Shop(), all_differences=True)


class Relay(Target):
    """Bytes from a peer, to a harness that writes and watches the session.

    Sealed, they follow a greeting, and `"after":0` stands for the latest public seq.
    """

    async def setup(self):
        self._harnesses = await self.connect(self.directory / "store")
        return [bytes([options]) + samples.RELAY_FRAMES for options in (0, SEAL, 0xFF)]

    async def read(self, options, data):
        harness = self._harnesses[options & KEEP_UNKNOWN]
        async with (
            harness.session(SESSION) as session,
            harness.watch(SESSION, after=None) as stream,
        ):
            first = await session.publish(Note())
            assert (await anext(stream)).seq == first
            if options & SEAL:
                data = b"Hpeer\n" + data.replace(b'"after":0', b'"after":%d' % first)
            link = _Link(harness._journals.reader.relay)
            link.connection_made(mock.Mock(get_write_buffer_size=int, is_closing=bool))
            step = 7 * (options >> 2) or len(data) or 1
            for start in range(0, len(data), step):
                link.data_received(data[start : start + step])
                await asyncio.sleep(0)
            link.connection_lost(None)
            last = await session.publish(Note())
            deliveries = await until(stream, Note)
        assert [seq for _, seq in deliveries if seq is not None] == [last] == [first + 1]
        assert deliveries[-1].seq == last, "a durable event came from the relay"
        assert all(event.visibility == "public" for event, _ in deliveries)
        hr.Transcript(deliveries)
        self.outcomes["read whole" if deliveries[1:] else "ignored"] += 1


def _id_in(line):
    return match[1].decode("latin-1") if (match := _ID.search(line)) else ""


def _starts_of(data, options):
    """The whole and some of its beginnings, so that a fuzzer has small inputs too."""
    lines = data.splitlines(keepends=True)
    lengths = (4, len(lines) // 2, len(lines))
    return [bytes([option]) + b"".join(lines[:n]) for option in options for n in lengths]


@contextlib.contextmanager
def _no_logged_errors():
    """An exception in a background task reaches nobody but the log."""
    errors, handler, log = [], logging.Handler(), logging.getLogger("harness_replay")
    handler.emit = lambda record: record.levelno >= logging.ERROR and errors.append(record)
    with mock.patch.object(log, "handlers", [handler]), mock.patch.object(log, "propagate", False):
        yield
    for record in errors:
        raise AssertionError(record.getMessage()) from (record.exc_info or [None, None])[1]
