"""How a worker finds sessions, against a store whose answers the test sets."""

import asyncio
from unittest import mock

import pytest

import harness_replay as hr
from harness_replay.journal.backend import SessionStat
from harness_replay.live.notices import Notices
from harness_replay.worker.scout import Scout


class Store:
    def __init__(self, clock):
        self.reader = self.backend = self
        self.relay = mock.Mock(start=mock.AsyncMock())
        self.notices = Notices(self.relay)
        self.stats, self.unsettled, self.active = {}, [], []
        self.found, self.sweeps, self.looks = [], [], []
        self.error = None
        self._clock = clock

    def put(self, session_id, version=1, held=False, deleted=False):
        self.stats[session_id] = SessionStat(0, version, held, deleted)

    async def unsettled_ids(self):
        self.sweeps.append(round(self._clock.elapsed))
        return self.unsettled

    async def active_ids(self, seconds):
        self.looks.append(round(seconds, 2))
        if self.error:
            raise self.error
        return self.active

    async def heads(self, session_ids):
        return {name: self.stats[name] for name in sorted(session_ids) if name in self.stats}

    async def finds(self, seconds=10):
        await asyncio.sleep(seconds)
        found, self.found[:] = list(self.found), []
        return found


@pytest.fixture
def store(clock):
    return Store(clock)


@pytest.fixture
async def scout(store):
    """It looks every ten seconds, and the test runs between two looks."""
    scout = Scout(store, store.notices, 10, store.found.append)
    await asyncio.sleep(5)
    yield scout
    if store.relay.listen.call_args.args[1] is not None:
        await scout.aclose()


async def test_a_session_is_found_once_for_each_change(store, scout):
    store.put("busy", held=True)
    store.put("chat")
    store.put("gone", deleted=True)
    store.active = list(store.stats)
    assert await store.finds(20) == ["chat"]
    store.put("chat", version=2)
    assert await store.finds(20) == ["chat"]


async def test_a_held_session_is_found_on_its_release_though_nothing_was_written(store, scout):
    store.put("chat")
    store.active = ["chat"]
    assert await store.finds() == ["chat"]
    store.put("chat", held=True)
    assert await store.finds() == []
    store.put("chat")
    store.active = []
    assert await store.finds() == ["chat"]
    store.put("chat", version=2)
    assert await store.finds() == []


async def test_a_sweep_finds_quiet_sessions_and_gets_rarer_as_they_get_more(store, scout):
    store.put("quiet")
    store.unsettled = ["quiet", *map(str, range(499))]
    assert await store.finds(260) == ["quiet"]
    assert store.sweeps == [0, 60, 160, 260]


async def test_looks_cover_an_outage_which_is_logged_once(store, scout, caplog):
    for _ in range(2):
        store.error = hr.StoreError("the database is away")
        await asyncio.sleep(10 if store.looks else 20)
        store.error = None
        await asyncio.sleep(10)
    assert store.looks == [15, 25, 35, 15, 25]
    assert ["the database is away" in message for message in caplog.messages] == [True, True]


async def test_a_closed_store_ends_the_search(store, scout, caplog):
    store.error = hr.StoreClosedError("closed")
    await asyncio.sleep(100)
    assert (len(store.looks), caplog.messages) == (1, [])


async def test_a_notice_finds_at_once_and_a_lost_one_brings_the_next_look_forward(store, scout):
    store.notices.post("chat")
    assert store.found == ["chat"]
    _, receive = store.relay.listen.call_args.args
    receive(None)
    assert await store.finds(1) == ["chat"]
    assert store.looks == [10]


async def test_a_reminder_replaces_the_one_before(store, scout):
    scout.remind("chat", 1)
    scout.remind("chat", 3)
    assert await store.finds(2) == []
    assert await store.finds(2) == ["chat"]


async def test_a_closed_scout_finds_nothing(store, scout):
    scout.remind("before", 1)
    await scout.aclose()
    scout.remind("after", 1)
    store.notices.post("chat")
    assert (await store.finds(100), store.looks) == ([], [])
