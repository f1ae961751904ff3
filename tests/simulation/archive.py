"""What was promised about forks, redactions, listings and searches."""

import re
from collections import defaultdict
from dataclasses import dataclass

import msgspec

import harness_replay as hr
from tests.simulation.model import Model, require, witness
from tests.support.events import Note, records

MARK = "[redacted]"
OWNERS = ("ann", "bob")
_WORD = re.compile(r"word-\d+-")


def _without_words(event):
    """What a redaction must leave alone."""
    if isinstance(event, Note):
        return msgspec.structs.replace(event, text=_WORD.sub(MARK, event.text))
    return event


def _notes(stored):
    events = ((getattr(record, "event", None), seq) for record, seq in stored)
    return [(event, seq) for event, seq in events if isinstance(event, Note)]


def _details(stored):
    """The title with its seq, the owner and the origin, as the notes in a journal give them."""
    found = {}
    for record, seq in stored:
        event = getattr(record, "event", None)
        if isinstance(event, hr.InternalNote) and event.topic == hr.events.details.DETAILS_TOPIC:
            found |= event.data | ({"title_seq": seq} if "title" in event.data else {})
    return found


@dataclass
class _Fork:
    at_seq: int | None
    # The words whose redaction had returned before it began.
    lacks: set
    # Someone was told that it exists.
    known: bool = False
    # The ids of its records, once an audit has compared them with the original's.
    ids: list | None = None


class Archive(Model):
    def __init__(self, disk, files, dice):
        super().__init__(disk, files.journal, dice)
        self._session_id = files.session_id
        self.forks = {}
        self._fork_notes = defaultdict(dict)
        # Every word that was written, those that a redaction was tried on, and those it removed.
        self.words, self._doomed, self.gone = [], set(), set()
        self._word_of = {}
        self._holders = defaultdict(set)

    def new_word(self):
        self.words.append(word := f"word-{len(self.words)}-")
        return word

    def offered(self, events):
        super().offered(events)
        self._word_of |= {note.event_id: _WORD.search(note.text)[0] for note in events}

    def holders(self, word):
        """The seqs that a search which begins now must find, unless the word is redacted."""
        return set(self._holders[word])

    def redacting(self, word):
        self._doomed.add(word)

    @witness
    def redacted(self, word):
        self.gone.add(word)
        self._require_erased(word, "after its redaction returned")
        self.dice.count("redactions")

    def forking(self, at_seq):
        self.forks[fork_id := f"fork-{len(self.forks)}"] = _Fork(at_seq, set(self.gone))
        return fork_id

    @witness
    def saw_fork(self, fork_id):
        self.forks[fork_id].known = True

    @witness
    def published_in_fork(self, fork_id, note, seq):
        self._fork_notes[fork_id][seq] = note.event_id
        self.dice.count("writes to forks")

    @witness
    def searched(self, word, hits, due, was_gone):
        require(all(word in hit.snippet for hit in hits), f"a search for {word} gave {hits}")
        seqs = [hit.seq for hit in hits if hit.session_id == self._session_id]
        require(seqs == sorted(set(seqs)), f"a search gave the seqs {seqs}")
        require(not (was_gone and seqs), f"a search finds {word}, which was redacted")
        missed = set() if word in self._doomed else due - set(seqs)
        require(not missed, f"a search misses seqs {sorted(missed)}")
        self.dice.count("searches")

    @witness
    def acknowledged(self, events, last_seq):
        super().acknowledged(events, last_seq)
        for seq, note in enumerate(events, last_seq - len(events) + 1):
            if note.visibility == "public":
                self._holders[self._word_of[note.event_id]].add(seq)

    def _learn(self, event, seq):
        super()._learn(_without_words(event), seq)

    def audit(self, records):
        self._audit_redactions(records)
        return super().audit(
            [
                (hr.EventRecord(_without_words(r.event)) if hasattr(r, "event") else r, seq)
                for r, seq in records
            ]
        )

    def _audit_redactions(self, stored):
        """Gives the words that the journal has lost."""
        fates = defaultdict(set)
        for note, _ in _notes(stored):
            word = self._word_of[note.event_id]
            fates[word].add(word not in note.text)
        for word, fate in fates.items():
            require(len(fate) == 1, f"{word} is redacted in part")
            require(word in self._doomed or not any(fate), f"{word} was redacted unasked")
            require(word not in self.gone or all(fate), f"the redaction of {word} is undone")
        return {word for word, fate in fates.items() if all(fate)}

    async def audit_store(self, connect, stored, safe):
        read_only = self.dice.rng.random() < 0.3
        async with connect(read_only=read_only) as harness:
            for word in sorted(self.gone):
                self._require_erased(word, "after a power loss")
            for word in () if read_only else sorted(self._audit_redactions(stored) - self.gone):
                self._require_erased(word, "after its redaction was cut off")
                self.dice.count("redactions cut off after the swap")
            journals = {self._session_id: stored}
            for fork_id, fork in self.forks.items():
                journals[fork_id] = await records(harness, fork_id)
                self._audit_fork(fork_id, fork, journals[fork_id], stored[:safe])
            await self._audit_index(harness, {id_: each for id_, each in journals.items() if each})

    def _audit_fork(self, fork_id, fork, copied, original):
        require(copied or not fork.known, f"{fork_id} is lost")
        if not copied:
            return
        origin = _details(copied).get("forked_from")
        require(origin, f"{fork_id} is not whole: it lacks its end")
        cut, ids = origin[1], [record.id for record, _ in copied]
        require(fork.at_seq is None or cut <= fork.at_seq, f"{fork_id} is cut at {cut}")
        if fork.ids is None:
            self.dice.count("forks")
            fork.ids = [record.id for record, _ in original[:cut]]
            pairs = zip(_notes(original[:cut]), _notes(copied), strict=False)
            same = all(_without_words(a).text == _without_words(b).text for (a, _), (b, _) in pairs)
            require(same, f"{fork_id} is not whole: a text differs")
        require(ids[: len(fork.ids)] == fork.ids, f"{fork_id} is not whole: its records differ")
        fork.known, fork.ids = True, ids
        for seq, event_id in self._fork_notes[fork_id].items():
            require(ids[seq - 1 : seq] == [event_id], f"seq {seq} of {fork_id} is lost")
        for word in fork.lacks:
            require(all(word not in n.text for n, _ in _notes(copied)), f"{fork_id} has {word}")

    async def _audit_index(self, harness, journals):
        rng, details = self.dice.rng, {id_: _details(each) for id_, each in journals.items()}
        for owner in (None, rng.choice(OWNERS)):
            infos = await harness.sessions(owner=owner)
            listed = {info.id: (info.last_seq, info.title) for info in infos if info.last_seq}
            due = {
                id_: (len(stored), details[id_].get("title"))
                for id_, stored in journals.items()
                if owner in (None, details[id_].get("owner"))
            }
            require(listed == due, f"the listing says {listed}, and the journals {due}")
        word = rng.choice([*self.words[-4:], MARK])
        due = set()
        for id_, stored in journals.items():
            public = (each for each in _notes(stored) if each[0].visibility == "public")
            due |= {(id_, seq) for note, seq in public if word in note.text}
            if word in (details[id_].get("title") or ""):
                due.add((id_, details[id_]["title_seq"]))
        found = sorted((hit.session_id, hit.seq) for hit in await harness.search(word, limit=1000))
        require(found == sorted(due), f"a search finds {found}, and the journals {sorted(due)}")
        self.dice.count("searches")

    def _require_erased(self, word, when):
        """A fork keeps its own copy, and so does what is cached of it."""
        is_in_a_fork = any(word not in fork.lacks for fork in self.forks.values())
        for path, data in self._disk.contents():
            may_be_a_forks = "/cache/index." in path or "/cache/." in path or "fork-" in path
            if not (is_in_a_fork and may_be_a_forks):
                require(word.encode() not in data, f"{path} holds {word} {when}")
