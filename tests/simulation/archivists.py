"""What the simulated processes do beside writing, in a run that forks, redacts and searches."""

import contextlib

import harness_replay as hr
from harness_replay import operations
from tests.simulation.actors import Actors
from tests.simulation.archive import OWNERS
from tests.simulation.model import SECRET
from tests.support.events import Note

_MAX_FORKS = 3
# The library passes over a session that cannot be read, so that the others are still found.
_READ_FAULTS = ("failed read", "failed sync")


class Archivists(Actors):
    turn_chance = 0.15

    def __init__(self, model, dice, session_id):
        super().__init__(model, dice, session_id)
        self._word = model.new_word()
        # Words that nobody will write again, so that a redaction must leave no trace of them.
        self._retired = []
        self._chores = [self._redact, self._redact, self._find, self._find, self._rename]
        if self._rng.random() < 0.5:
            self._chores += [self._fork, self._fork, self._write_to_a_fork]

    async def do_chores(self, harness):
        while self._storming():
            await self._rest(0.03)
            await self._attempt(self._rng.choice(self._chores)(harness))

    def _note(self):
        text = self._word + "x" * self._rng.choice((0, 10, 300, 2500))
        if self._rng.random() < 0.2:
            return Note(session_id=self._session_id, text=text + SECRET, visibility="internal")
        return Note(session_id=self._session_id, text=text)

    async def _redact(self, harness):
        if not self._model.head:
            return
        if self.batches and self._rng.random() < 0.7:
            self._retired.append(self._word)
            self._word, self.batches = self._model.new_word(), []
        if self._retired:
            word = self._rng.choice(self._retired[-2:])
            self._model.redacting(word)
            await operations.redact_session(harness, self._session_id, word, wait=0.05)
            self._model.redacted(word)

    async def _rename(self, harness):
        word, owner = self._model.new_word(), self._rng.choice(OWNERS)
        # A search leaves out a title that equals the next hit, as a redacted word alone would.
        await harness.update_session(self._session_id, title=f"On {word}", owner=owner)
        self._retired.append(word)

    async def _fork(self, harness):
        if self._model.head and len(self._model.forks) < _MAX_FORKS:
            at_seq = self._rng.choice((None, self._rng.randint(1, self._model.head)))
            fork_id = self._model.forking(at_seq)
            # A reader may be in the way of the last step, and a writer may have come first.
            with contextlib.suppress(hr.SessionExistsError):
                await operations.fork_session(harness, self._session_id, fork_id, at_seq=at_seq)
                self._model.saw_fork(fork_id)

    async def _write_to_a_fork(self, harness):
        for info in (await harness.sessions(prefix="fork-"))[-1:]:
            if info.last_seq:
                self._model.saw_fork(info.id)
                async with harness.session(info.id, wait=0.05) as session:
                    note = Note(text="later")
                    self._model.published_in_fork(info.id, note, await session.publish(note))

    async def _find(self, harness):
        model, word = self._model, self._rng.choice(self._model.words[-3:])
        if self._rng.random() < 0.2:
            await harness.sessions(owner=self._rng.choice(OWNERS))
        due, was_gone = model.holders(word), word in model.gone
        hits = await harness.search(word, limit=1000)
        if any(self._dice.tally[fault] for fault in _READ_FAULTS):
            due = set()
        model.searched(word, hits, due, was_gone)
