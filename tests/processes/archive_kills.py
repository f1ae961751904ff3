"""SIGKILL a process that forks, redacts and searches, and compare the store with its journals."""

import asyncio
import itertools
import random
import re
from collections import Counter, defaultdict

import harness_replay as hr
from harness_replay import operations
from tests.operations.helpers import holds
from tests.processes import programs
from tests.processes.children import PATIENCE_SECONDS, Child
from tests.support.events import EVENTS, Note, collect

# A fork keeps its own copy of a text, so one session is redacted and another is forked.
REDACTED, FORKED = "chat", "original"
MARK = "[redacted]"
_WORD = re.compile(r"word-\d+-\d+-")


async def _write(link, harness, session_id, word):
    """The first note is a blob. The search puts both in the index."""
    notes = [Note(text=word + "x" * size, data=word[5:]) for size in (3000, 5)]
    async with harness.session(session_id, wait=PATIENCE_SECONDS) as session:
        await session.publish(*notes)
    link.tell(("written", (session_id, notes[-1].event_id)))
    assert len(await harness.search(word)) == len(notes)


async def fork_and_redact(link, target, life):
    async def redact(harness):
        for number in itertools.count(0, 2):
            await _write(link, harness, REDACTED, word := f"word-{life}-{number}-")
            link.tell(("redacting", word))
            await operations.redact_session(harness, REDACTED, word, wait=PATIENCE_SECONDS)
            link.tell(("redacted", word))

    async def fork(harness):
        for number in itertools.count(1, 2):
            await _write(link, harness, FORKED, f"word-{life}-{number}-")
            link.tell(("forking", fork_id := f"fork-{life}-{number}"))
            await operations.fork_session(harness, FORKED, fork_id)
            link.tell(("forked", fork_id))

    limits = hr.Limits(lease_seconds=programs.UNCONTESTED_LEASE_SECONDS, offload_bytes=2000)
    async with hr.connect(target, events=EVENTS, limits=limits) as harness:
        await asyncio.gather(redact(harness), fork(harness))


async def survive_archive_kills(target, ledger, seed, kills):
    rng, told, tally = random.Random(seed), defaultdict(list), Counter()
    for life in range(kills):
        with Child(fork_and_redact, target, life) as child:
            messages = await child.kill_after(rng.randrange(3, 9), rng.random() * 0.03)
        for what, value in messages:
            told[what].append(value)
        async with programs.connect(target, read_only=True) as onlooker:
            await programs.no_lease_is_held(onlooker)
        async with programs.connect(target) as harness:
            notes = await _notes_by_session(harness)
            gone = await _check_redactions(target, notes.get(REDACTED, []), told)
            await _check_forks(harness, notes, told)
            await _check_index(harness, notes, rng)
        stored = {(id_, note.event_id) for id_, each in notes.items() for note, _ in each}
        assert set(told["written"]) <= stored
        for what, value in messages:
            if what == "redacting" and value not in told["redacted"]:
                tally[f"redactions cut off {'after' if value in gone else 'before'} the swap"] += 1
            elif what == "forking" and value not in told["forked"]:
                tally[f"forks cut off and {'whole' if value in notes else 'absent'}"] += 1
    return tally + Counter(redactions=len(told["redacted"]), forks=len(told["forked"]))


async def _notes_by_session(harness):
    found = {}
    for info in await harness.sessions():
        assert info.last_seq == await harness.store.tip(info.id)
        if info.last_seq:
            history = await collect(harness.history(info.id))
            found[info.id] = [(event, seq) for event, seq in history if isinstance(event, Note)]
    return found


async def _check_redactions(target, notes, told):
    """Gives the words that the journal has lost. Nothing else may hold them."""
    gone = {f"word-{note.data}" for note, _ in notes if note.text.startswith(MARK)}
    assert set(told["redacted"]) <= gone <= set(told["redacting"])
    for word in gone:
        assert not await holds(target, word), word
    return gone


async def _check_forks(harness, notes, told):
    assert set(told["forked"]) <= notes.keys()
    for fork_id in notes.keys() - {REDACTED, FORKED}:
        original, cut = (await harness.session_info(fork_id)).forked_from
        copied = [(note.text, seq) for note, seq in notes[fork_id]]
        assert copied == [(note.text, seq) for note, seq in notes[original] if seq <= cut]
        assert copied[-1][0].startswith(fork_id.replace("fork", "word"))


async def _check_index(harness, notes, rng):
    texts = {(id_, seq): note.text for id_, each in notes.items() for note, seq in each}
    words = sorted(set(_WORD.findall(" ".join(texts.values()))))
    for needle in ("word-", MARK, *rng.sample(words, min(1, len(words)))):
        found = [(hit.session_id, hit.seq) for hit in await harness.search(needle, limit=1000)]
        assert sorted(found) == sorted(place for place, text in texts.items() if needle in text)
    idle = [info.id for info in await harness.sessions(state="idle") if info.last_seq]
    assert sorted(idle) == sorted(notes)
