"""What was promised to whom. It knows nothing of the library's workings but the line format."""

import asyncio
import contextlib
import re
from collections import Counter

import msgspec

import harness_replay as hr
from tests.simulation.loop import current_process

SECRET = "s3cret"
# Every step streams a prefix of this, so any token can be checked against its offset.
SCRIPT = "".join(f"{number} é " for number in range(200))

TURN_ENDS = (hr.TurnDone, hr.TurnFailed, hr.TurnInterrupted)
# What may end a worker's turn. No crash, shutdown or trouble in the store is among them.
_GOOD_CAUSES = (
    None,
    "interrupted",
    "OverloadedError",
    "OutcomeUnknownError",
    "TooManyAttemptsError",
)


class Violation(AssertionError):
    pass


def require(condition, problem):
    if not condition:
        raise Violation(problem)


def witness(method):
    """What a dead process does while it unwinds never happened."""

    def checked(*args):
        return method(*args) if current_process().alive else None

    return checked


class Model:
    def __init__(self, disk, journal_path, dice):
        self._disk = disk
        self._path = journal_path
        self.dice = dice
        self._safe_seq = 0
        # By seq, each event that a writer was told is stored, or that a reader got.
        self.events = {}
        # The last public seq that was acknowledged to anyone, and that each process has seen.
        self._acknowledged_head = 0
        self._seen_heads = Counter()
        # Pairs of seqs between which a reader was given nothing.
        self._hops = set()
        self._batches = []
        self.tools = Counter()
        # The turns whose sender was told that they are queued, and the replies that were stored.
        self._sent = set()
        self._replies = set()
        self.trace = []

    def offered(self, events):
        self._batches.append([event.event_id for event in events])

    @witness
    def acknowledged(self, events, last_seq):
        require(self._is_safe(last_seq), f"seq {last_seq} was acknowledged before it was synced")
        self.dice.count("acknowledged writes")
        for seq, event in enumerate(events, last_seq - len(events) + 1):
            self._learn(event, seq)
            if event.visibility == "public":
                self._acknowledged_head = max(self._acknowledged_head, seq)

    @property
    def head(self):
        """How far a replay that this process opens now must go."""
        return max(self._acknowledged_head, self._seen_heads[current_process()])

    @witness
    def delivered(self, event, seq, previous):
        require(seq > previous, f"a reader got seq {seq} after seq {previous}")
        self.shown(event)
        self._seen(event, seq)
        self.nothing_between(previous, seq)
        self.dice.count("durable deliveries")

    @witness
    def nothing_between(self, previous, seq):
        self._hops.add((previous, seq))

    @witness
    def answered(self, resolved):
        journal = self._disk.find(self._path).live
        at = journal.find(b'"id":"%b"' % resolved.event_id.encode())
        require(at >= 0, "an answer returned before it was in the journal")
        self._seen(resolved, journal.count(b"\n", 0, at))
        self.dice.count("answers")

    @witness
    def sent(self, turn_id):
        journal = self._disk.find(self._path)
        queued = rb'"type":"TurnQueued".*"turn_id":"%b"' % turn_id.encode()
        found = re.search(queued, journal.live)
        require(found, "a send returned before it was in the journal")
        if self._is_safe(journal.live.count(b"\n", 0, found.start())):
            self._sent.add(turn_id)
        else:
            require(journal.dropped, "a send returned before it was synced")
        self.dice.count("sends")

    @witness
    def model_called(self, prompt, key):
        require((prompt, key) not in self._replies, f"the reply {key!r} was asked for again")

    @witness
    def replied(self, prompt, key):
        self._replies.add((prompt, key))

    @witness
    def tool_started(self, turn_id):
        self.tools[turn_id] += 1
        require(self.tools[turn_id] == 1, f"the tool of turn {turn_id} started twice")
        self.dice.count("tool starts")

    def shown(self, value):
        private = getattr(value, "visibility", "public") != "public"
        data = value if isinstance(value, bytes) else msgspec.json.encode(value)
        require(not private and SECRET.encode() not in data, f"something private shows: {value}")

    def before_power_loss(self):
        """Forget the sightings that `_seen` excused, and give the last seq that must survive."""
        self._is_safe(float("inf"))
        safe = self._safe_seq
        self.events = {seq: event for seq, event in self.events.items() if seq <= safe}
        self._hops = {hop for hop in self._hops if hop[1] <= safe + 1}
        return safe

    def audit(self, records):
        """Compare all of it with the whole journal. Gives the open turns and gates."""
        require([seq for _, seq in records] == list(range(1, len(records) + 1)), "seqs have holes")
        seqs = {record.id: seq for record, seq in records}
        require(len(seqs) == len(records), "a record is stored twice")
        stored = {seq: r.event for r, seq in records if isinstance(r, hr.EventRecord)}
        for seq, event in self.events.items():
            require(stored.get(seq) == event, f"seq {seq} is lost or changed: {event}")
        for ids in self._batches:
            places = [seqs[id_] for id_ in ids if id_ in seqs]
            atomic = not places or places == list(range(places[0], places[0] + len(ids)))
            require(atomic, f"part of a batch is stored, at {places}")
        public = {seq for seq, event in stored.items() if event.visibility == "public"}
        for previous, seq in self._hops:
            skipped = public.intersection(range(previous + 1, seq))
            require(not skipped, f"a reader went silently past seqs {sorted(skipped)}")
        epochs = [record.epoch for record, _ in records if isinstance(record, hr.FenceRecord)]
        require(epochs == sorted(set(epochs)), f"the fences have epochs {epochs}")
        queued = self._audit_queue(stored.values())
        turns, gates = self._audit_turns(stored.values())
        return turns | dict.fromkeys(queued, "queued"), gates

    async def audit_store(self, connect, stored, safe):
        """Check what else the store holds, given the session's records."""

    def _audit_queue(self, events):
        """Gives the prompts that still wait."""
        queue, ever, running = [], set(), None
        for event in events:
            if isinstance(event, hr.TurnQueued):
                require(event.turn_id not in ever, "a prompt was queued twice")
                queue.append(event.turn_id)
                ever.add(event.turn_id)
            elif event.turn_id not in ever:
                continue
            elif isinstance(event, hr.TurnStarted):
                require(queue[:1] == [event.turn_id], "a prompt started out of order")
                require(running is None, "two prompts ran at once")
                running = queue.pop(0)
                self.dice.count("retries" if event.retry_of else "prompts")
            elif isinstance(event, TURN_ENDS):
                cause = getattr(event, "error", None) or getattr(event, "reason", None)
                require(cause in _GOOD_CAUSES, f"a worker's turn was lost to {cause!r}")
                if event.turn_id == running:
                    running = None
                else:
                    queue.remove(event.turn_id)
        require(self._sent <= ever, f"the prompts {self._sent - ever} are lost")
        return queue

    def _audit_turns(self, events):
        turns, gates, approved, started = {}, set(), set(), set()
        # A tool goes by its prompt where that is queued, since a retry has another turn id.
        prompts = {e.turn_id: e.message.text for e in events if isinstance(e, hr.TurnQueued)}
        begun = set()
        for event in events:
            if isinstance(event, hr.TurnStarted):
                turns[event.turn_id] = "running"
                begun.add(event.turn_id)
            elif isinstance(event, hr.TurnInterrupted) and event.turn_id in prompts.keys() - begun:
                continue
            elif isinstance(event, (hr.TurnPaused, hr.TurnResumed, *TURN_ENDS)):
                require(turns.get(event.turn_id), f"{event.type} is for a turn that is not open")
                turns[event.turn_id] = "paused" if isinstance(event, hr.TurnPaused) else "running"
                if isinstance(event, TURN_ENDS):
                    del turns[event.turn_id]
            elif isinstance(event, hr.GateOpened):
                gates.add(event.gate.id)
            elif isinstance(event, hr.GateResolved):
                require(event.gate_id in gates, "a gate was closed twice")
                gates.remove(event.gate_id)
                if event.action == "approve":
                    approved.add(prompts.get(event.turn_id, event.turn_id))
            elif isinstance(event, hr.ToolStarted):
                owner = prompts.get(event.turn_id, event.turn_id)
                require(owner in approved, "a tool started with no approval before it")
                started.add(owner)
        require(self.tools.keys() <= started, "a tool ran, and the journal does not say so")
        return turns, gates

    def _seen(self, event, seq):
        if not self._is_safe(seq):
            # The one exception, which docs/guarantees.md states: the kernel lied to the reader.
            lied = self._disk.find(self._path).dropped
            require(lied, f"seq {seq} was seen before it was synced")
            self.dice.count("seen after a failed sync (not promised)")
        self._learn(event, seq)

    def _learn(self, event, seq):
        self.trace.append((current_process().name, seq, event.event_id))
        known = self.events.setdefault(seq, event)
        require(known == event, f"seq {seq} is both {known} and {event}")
        if event.visibility == "public":
            self._seen_heads[current_process()] = max(self.head, seq)

    def _is_safe(self, seq):
        if seq > self._safe_seq and (file := self._disk.find(self._path, "platter")):
            # A record counts only once the line that ends its batch is safe too.
            safe = file.safe_prefix()
            batch_end = safe.rfind(b',"end":true', 0, max(0, safe.rfind(b"\n")))
            self._safe_seq = safe.count(b"\n", 0, max(0, batch_end))
        return seq <= self._safe_seq

    @contextlib.contextmanager
    def typed_errors(self):
        """Let through only the errors that the faults of this run can explain."""
        try:
            yield
        except hr.HarnessError as error:
            if not current_process().alive:
                return
            if current_process().stopping:
                raise asyncio.CancelledError from error
            rates = self.dice.rates
            unreadable = rates["failed open"] or rates["failed read"] or rates["failed sync"]
            unwritable = unreadable or rates["failed write"]
            explained = {
                hr.ReplayReadError: unreadable and "damaged" not in str(error),
                hr.WriteError: unwritable,
                hr.StoreError: unwritable,
            }.get(type(error), isinstance(error, _ORDINARY))
            own_bug = not isinstance(error.__cause__, (OSError, hr.HarnessError, type(None)))
            if own_bug or not explained:
                raise Violation(f"no fault explains {error!r}") from error
            self.dice.count("typed errors")


_ORDINARY = (
    hr.LeaseHeldError,
    hr.SessionClosedError,
    hr.GateNotOpenError,
    hr.TurnStateError,
    hr.TurnInterruptedError,
    hr.OutcomeUnknownError,
)


class Reader:
    """One consumer. Like a browser, it keeps its position when it reconnects."""

    def __init__(self, model, position=0):
        self._model = model
        self.position = position
        self.reconnect()

    def reconnect(self):
        self._chars = {}
        self._finished = set()

    def got(self, delivery):
        if not current_process().alive:
            return
        event, seq = delivery
        if seq is not None:
            self._model.delivered(event, seq, self.position)
            self.position = seq
            if isinstance(event, hr.StepDone):
                self._finished.add(event.step_id)
            elif isinstance(event, TURN_ENDS):
                self._finished.add(event.turn_id)
            return
        self._model.shown(event)
        if isinstance(event, hr.TokenDelta):
            self._model.dice.count("tokens")
            stale = self._finished & {event.step_id, event.turn_id}
            require(not stale, "a token followed the end of its step")
            start = self._chars.get(event.step_id, 0)
            end = self._chars[event.step_id] = start + len(event.text)
            continues = (event.offset, event.text) == (start, SCRIPT[start:end])
            require(continues, f"a token at {event.offset} does not continue {start} characters")
