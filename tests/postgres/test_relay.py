import asyncio

from harness_replay.backends.postgres import relay as relay_module
from harness_replay.backends.postgres.relay import MAX_MESSAGE_BYTES, MAX_QUEUED_BYTES
from tests.postgres.helpers import soon


async def listening(backend, session_id):
    heard = asyncio.Queue()
    await backend.relay.start()
    backend.relay.listen(session_id, heard.put_nowait)
    assert await soon(heard.get()) is None
    return heard


async def take(heard, count):
    return [await soon(heard.get()) for _ in range(count)]


async def test_messages_arrive_in_order_in_few_notifications(connect, sql):
    sender, receiver = await connect(), await connect()
    own, heard = await listening(sender, "s"), await listening(receiver, "s")
    payloads = asyncio.Queue()
    await sql.add_listener(sender.relay._channel("s"), lambda *args: payloads.put_nowait(args))
    largest = b'"%b"' % ("é" * (MAX_MESSAGE_BYTES // 2 - 1)).encode()
    assert len(largest) == sender.relay.max_message_bytes
    messages = [*(b"%d" % n for n in range(2000)), largest, largest, '"\u2028"'.encode()]
    for message in messages:
        sender.relay.send("s", message)
    assert await take(heard, len(messages)) == messages
    await sql.execute("SELECT")
    assert 1 <= payloads.qsize() <= 5
    receiver.relay.send("s", b'"reply"')
    assert await take(own, 1) == [b'"reply"']


async def test_only_the_sessions_listeners_hear(connect):
    sender, receiver, stranger = await connect(), await connect(), await connect(schema="other")
    await sender.relay.start()
    heard, left = await listening(receiver, "s"), await listening(receiver, "t")
    receiver.relay.listen("t", None)
    await stranger.relay.start()
    stranger.relay.send("s", b"0")
    await stranger.aclose()
    sender.relay.send("t", b"1")
    sender.relay.send("s", b"2")
    await sender.aclose()
    assert await take(heard, 1) == [b"2"]
    assert left.empty()


async def test_a_full_queue_drops_messages(connect):
    sender = await connect()
    await sender.relay.start()
    heard = await listening(await connect(), "s")
    fitting = MAX_QUEUED_BYTES // 4096
    sender.relay.send("s", b"1" * (MAX_MESSAGE_BYTES + 1))
    for _ in range(fitting + 1):
        sender.relay.send("s", b"2" * 4096)
    assert set(await take(heard, fitting)) == {b"2" * 4096}
    sender.relay.send("s", b"3")
    assert await take(heard, 1) == [b"3"]


async def test_listeners_are_told_of_a_cut_and_of_a_silence(connect, proxy, monkeypatch):
    monkeypatch.setattr(relay_module, "HEARTBEAT_SECONDS", 0.05)
    sender = await connect()
    await sender.relay.start()
    heard = await listening(await connect(proxy.url, outage_seconds=1), "s")
    for disrupt in (proxy.cut_all, proxy.silence_open_connections):
        disrupt()
        assert await take(heard, 1) == [None]
        sender.relay.send("s", b"1")
        assert await take(heard, 1) == [b"1"]
