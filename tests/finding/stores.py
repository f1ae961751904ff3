"""Random histories, and what a listing or a search of them must give by a full scan."""

import contextlib
import itertools
import unicodedata

import harness_replay as hr
from harness_replay.harness import journals_of
from harness_replay.operations import delete_session

WORDS = [
    "refund",
    "Order-48213",
    "timed out",
    "退款申请",
    "Привет",
    "50%",
    'a "b" AND c*',
    "Straße",
]
QUERIES = [
    *WORDS,
    "fun",
    "482",
    "款",
    "退款",
    "ПРИВЕТ",
    "%",
    "*",
    "e",
    "STRASSE",
    "cust-1",
    "absent",
]
OWNERS = ["ada", "bob"]
FILTERS = [
    {"owner": "ada"},
    {"prefix": "cust-1"},
    {"state": "waiting"},
    {"state": "idle"},
    {"state": ["ready", "waiting"]},
    {"last_turn": "failed"},
    {"last_turn": "queued"},
    {"metadata": {"team": 1}},
    {"metadata": {"team": None}, "owner": "bob"},
    {"owner": "bob", "prefix": "cust", "last_turn": "done", "metadata": {"team": 2}},
]


async def chat(harness, session_id, prompt, reply="ok"):
    async with harness.session(session_id) as session, session.turn(prompt) as turn:
        await turn.step(hr.Message.assistant(reply))


async def change_something(harness, dice):
    session_id = f"{dice.choice(['cust', 'Test'])}-{dice.randrange(12)}"
    words = " ".join(dice.sample(WORDS, 2))
    with contextlib.suppress(hr.SessionDeletedError, hr.SessionNotFoundError, ZeroDivisionError):
        match dice.randrange(16):
            case 0:
                await delete_session(harness, session_id)
            case 1 | 2 | 3 | 4:
                owner, metadata = dice.choice(OWNERS), {"team": dice.choice([1, 2, None])}
                await harness.update_session(session_id, owner=owner, metadata=metadata)
            case 5 | 6:
                await harness.update_session(session_id, title=dice.choice([words, None]))
            case 7:
                await harness.send(session_id, words)
            case kind:
                await harness.interrupt(session_id)
                async with harness.session(session_id) as session, session.turn(words) as turn:
                    step = hr.StepDone(messages=[hr.Message.assistant(dice.choice(WORDS))])
                    await session.publish(step, hr.InternalNote(topic="t", data="absent"))
                    if kind == 8:
                        raise ZeroDivisionError
                    if kind == 9:
                        await turn.open_gate("k", dice.choice(WORDS))
                    if kind == 10:
                        await session.publish(hr.MessagesRetracted(event_ids=[step.event_id]))


def fits(info, owner=None, prefix="", state=None, last_turn=None, metadata=None):
    return (
        owner in (None, info.owner)
        and info.id.startswith(prefix)
        and (state is None or info.state in state)
        and last_turn in (None, info.last_turn)
        and all(info.metadata.get(key) == value for key, value in (metadata or {}).items())
    )


async def texts_of(harness, info):
    """By seq. The title's is left out, since no public view shows it."""
    texts, seqs = {0: info.id}, {}
    async for event, seq in harness.history(info.id):
        seqs[event.event_id] = seq
        match event:
            case hr.TurnStarted() | hr.TurnQueued():
                texts[seq] = event.message.text
            case hr.StepDone():
                texts[seq] = event.messages[0].text
            case hr.GateOpened():
                texts[seq] = event.gate.title
            case hr.TurnFailed():
                texts[seq] = event.error
            case hr.MessagesRetracted():
                del texts[seqs[event.event_ids[0]]]
    return texts, set(seqs.values())


def holds(text, query):
    return query.casefold() in unicodedata.normalize("NFKC", text or "").casefold()


async def all_pages(read, size, after_of):
    found = []
    while page := await read(after=after_of(found[-1]) if found else None, limit=size):
        found += page
        assert len(found) < 10_000
    return found


async def assert_equals_full_scan(harness):
    for order in ("id", "recent"):
        everything = await harness.sessions(order=order, limit=1000)
        for filters in FILTERS:

            def read(order=order, filters=filters, **page):
                return harness.sessions(order=order, **filters, **page)

            found = await all_pages(read, 4, lambda info: info.id)
            assert found == [info for info in everything if fits(info, **filters)], filters
    scanned = {info.id: await texts_of(harness, info) for info in everything}
    for query, filters in zip(QUERIES, itertools.cycle([{}, {}, {"owner": "ada"}])):
        hits = await all_pages(
            lambda query=query, filters=filters, **page: harness.search(query, **filters, **page),
            15,
            lambda hit: hit,
        )
        assert all(holds(hit.snippet, query) for hit in hits)
        in_titles = [hit for hit in hits if hit.seq and hit.seq not in scanned[hit.session_id][1]]
        wanted = [info for info in everything if fits(info, **filters)]
        assert [hit.session_id for hit in in_titles] == [
            info.id for info in wanted if holds(info.title, query)
        ]
        assert [(hit.session_id, hit.seq) for hit in hits if hit not in in_titles] == [
            (info.id, seq)
            for info in wanted
            for seq, text in scanned[info.id][0].items()
            if holds(text, query)
        ], query
    gates = await harness.open_gates()
    owners = {info.id: info.owner for info in everything}
    assert await all_pages(
        lambda **page: harness.open_gates(owner="ada", **page), 1, lambda gate: gate.session_id
    ) == [gate for gate in gates if owners[gate.session_id] == "ada"]


async def assert_index_is_whole(harness):
    """Or else equal answers could all have come from scans."""
    index = journals_of(harness).reader.index
    for text in (False, True):
        assert await index.behind(text=text, after=None, recent=False, limit=99) == []
