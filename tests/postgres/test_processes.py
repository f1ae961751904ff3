"""Real processes, frozen and killed, and a server that is killed under them."""

import asyncio
import random
import signal

import pytest

import harness_replay as hr
from tests.postgres import workers
from tests.postgres.helpers import PATIENCE_SECONDS, entry, expire_leases, read_ids, soon, until
from tests.postgres.proxy import Cut, Proxy
from tests.processes import programs
from tests.support import events
from tests.support.events import EVENTS, Note, collect, records


async def stop_and_compare(harness, names, writers, watchers):
    """The journals, and what each watcher saw, are exactly what the writers were promised."""
    for writer in writers:
        writer.tell("stop")
    by_writer = [await writer.hear() for writer in writers]

    journals = []
    for name in names:
        stored = {seq: record.id for record, seq in await records(harness, name)}
        promised = {
            seq: event_id
            for acknowledged in by_writer
            for session_id, last, ids in acknowledged
            if session_id == name
            for seq, event_id in enumerate(ids, last - len(ids) + 1)
        }
        assert list(stored) == list(range(1, len(stored) + 1))
        history = await collect(harness.history(name))
        assert {seq: event.event_id for event, seq in history} == promised
        assert len(set(promised.values())) == len(promised)
        async with harness.session(name, wait=PATIENCE_SECONDS) as session:
            seq = await session.publish(last := Note(text=workers.LAST))
        journals.append([*sorted(promised.items()), (seq, last.event_id)])
    for watcher in watchers:
        assert await watcher.hear() == journals
    assert all(by_writer)


async def test_many_workers_start_at_once_on_an_empty_database(spawn, postgres_url):
    children = [spawn(workers.start_together, postgres_url, f"s{n}") for n in range(8)]
    for child in children:
        await child.hear()
    for child in children:
        child.tell("go")
    assert [await child.hear() for child in children] == [2] * 8


@pytest.mark.parametrize("appends", [1, 7, 40])
async def test_a_writer_frozen_in_full_flow_writes_nothing_once_replaced(
    spawn, postgres_url, appends
):
    writer = spawn(workers.write_until_deposed, postgres_url)
    said = [await writer.hear() for _ in range(appends)]
    writer.signal(signal.SIGSTOP)
    async with (
        hr.connect(postgres_url, events=EVENTS) as harness,
        harness.session("chat", wait=PATIENCE_SECONDS) as successor,
    ):
        fence = successor.last_seq
        writer.signal(signal.SIGCONT)
        *acknowledged, ending = said + await writer.hear_the_rest()
        assert ending is hr.LeaseLostError
        assert acknowledged == list(range(2, fence))
        assert await successor.publish(Note()) == fence + 1


async def test_the_fence_alone_stops_a_frozen_writer(spawn, postgres_url, connect, sql):
    """Its successor has written nothing yet, so the next seq is free and the tip is the same."""
    writer = spawn(workers.write_when_told, postgres_url)
    tip = await writer.hear()
    writer.signal(signal.SIGSTOP)
    await expire_leases(sql)
    backend = await connect()
    successor = await backend.acquire("chat")
    writer.signal(signal.SIGCONT)
    writer.tell("go")
    assert await writer.hear() is hr.LeaseLostError
    await successor.append([entry("new")])
    assert (await read_ids(backend, "chat"))[tip:] == ["new"]


async def test_a_watcher_hears_of_a_writer_that_died_with_the_server(spawn, crashable_server):
    assert hr.Limits().lease_seconds <= 15
    url = crashable_server.create_database()
    writer = spawn(programs.obey, url)
    await programs.order(writer, "turn")
    async with hr.connect(url) as harness, harness.watch(programs.SESSION) as stream:
        await events.until(stream, hr.TurnStarted)
        crashable_server.kill()
        await writer.kill()
        await asyncio.to_thread(crashable_server.start)
        event, _ = await soon(anext(stream))
    assert (type(event), event.reason) == (hr.TurnInterrupted, "crashed")


async def test_four_writers_and_four_watchers_ride_out_kills_and_cuts(spawn, crashable_server):
    url, names, dice = crashable_server.create_database(), ["a", "b", "c"], random.Random(4)
    cut_kinds = []

    def decide(data):
        if dice.random() > (0.1 if b"doubtful" in data else 0.005):
            return None
        cut_kinds.append(dice.choice([Cut.ANSWER, Cut.ANSWER, Cut.REQUEST]))
        return cut_kinds[-1]

    async with hr.connect(url, events=EVENTS) as harness, Proxy(url) as proxy:

        async def written():
            return sum([await harness.store.tip(name) for name in names])

        async def more_work():
            enough, cuts = await written() + 150, proxy.cuts + 5

            async def is_done():
                return await written() > enough and proxy.cuts > cuts

            await until(is_done)

        watchers = [spawn(workers.watch_through_trouble, proxy.url, names) for _ in range(4)]
        for watcher in watchers:
            await watcher.hear()
        writers = [
            spawn(workers.write_through_trouble, proxy.url, dice.sample(names, 3), seed)
            for seed in range(4)
        ]
        proxy.decide = decide
        for _ in range(3):
            await more_work()
            await asyncio.to_thread(crashable_server.restart)
        await more_work()
        await stop_and_compare(harness, names, writers, watchers)
    assert Cut.ANSWER in cut_kinds
