"""A notification uses up a transaction id, so none is sent for tokens that nobody listens to."""

import asyncio

import pytest

import harness_replay as hr
from harness_replay.backends.postgres import audience
from harness_replay.backends.postgres.audience import ANSWER_SECONDS, ASK_AGAIN_SECONDS, Audience
from harness_replay.backends.postgres.relay import GATHER_SECONDS
from tests.postgres.helpers import soon, until
from tests.postgres.test_relay import listening, take
from tests.support import events

TOKENS = 100
UNHURRIED = hr.Limits(lease_seconds=600)


@pytest.fixture
def postgres_url(crashable_server):
    """Transaction ids are counted for a whole server, so this one has no other users."""
    return crashable_server.create_database()


async def ids_used_by_tokens(sql, turn):
    next_id = "SELECT txid_snapshot_xmax(txid_current_snapshot())"
    before = await sql.fetchval(next_id)
    for _ in range(TOKENS):
        turn.delta("x")
        await asyncio.sleep(2 * GATHER_SECONDS)  # A model's pace, at which none are merged.
    return await sql.fetchval(next_id) - before


async def falls_silent(backend, session_id):
    async def silent():
        if wanted := backend.relay.has_audience(session_id):
            backend.relay.send(session_id, b"0")
        return not wanted

    await until(silent)


@pytest.mark.parametrize("query", ["", "?pgbouncer=true"])
async def test_tokens_cost_transaction_ids_only_while_watched(postgres_url, sql, query):
    async with (
        hr.connect(postgres_url + query, limits=UNHURRIED) as writer,
        writer.session("chat") as session,
        session.turn("Hello") as turn,
    ):
        assert await ids_used_by_tokens(sql, turn) < TOKENS / 10
        async with hr.connect(postgres_url) as other, other.watch("chat") as stream:
            await events.until(stream, hr.TurnStarted)
            assert await ids_used_by_tokens(sql, turn) > TOKENS / 4
            if not query:  # A writer that cannot listen never hears the request for earlier text.
                text = ""
                while len(text) < 2 * TOKENS:
                    token = (await soon(anext(stream))).event
                    text = text[: token.offset] + token.text
                assert text == "x" * 2 * TOKENS


async def test_an_earlier_listener_misses_nothing(connect):
    heard = await listening(await connect(), "s")
    writer = await connect()
    await listening(writer, "s")
    messages = [b"%d" % n for n in range(30)]
    for message in messages:
        assert writer.relay.has_audience("s")
        writer.relay.send("s", message)
        await asyncio.sleep(0.001)
    assert await take(heard, len(messages)) == messages


async def test_a_writer_notices_listeners_come_and_go(connect, monkeypatch):
    monkeypatch.setattr(audience, "ANSWER_SECONDS", 0.1)
    monkeypatch.setattr(audience, "ASK_AGAIN_SECONDS", 0.3)
    writer, other = await connect(), await connect()
    told = await listening(writer, "s")
    await falls_silent(writer, "s")
    await listening(other, "s")
    assert await soon(told.get()) is None
    assert writer.relay.has_audience("s")
    await other.aclose()
    await falls_silent(writer, "s")


async def test_a_listener_of_the_first_release_is_never_asked_again(connect, sql):
    writer = await connect()
    heard = await listening(writer, "s")
    await sql.execute("SELECT pg_notify($1, E'0123456789abcdef 7\\n1')", writer.relay._channel("s"))
    assert await take(heard, 1) == [b"1"]
    [known] = writer.relay._audiences.values()
    assert known.wants_message(1e12) and not known.take_question(1e12)


def test_messages_flow_while_a_known_listener_is_asked_again():
    known = Audience()
    known.heard(answers_questions=True)
    assert known.wants_message(0) and known.take_question(0)
    assert known.wants_message(ANSWER_SECONDS / 2) and not known.awaits_first_answer(0)
    assert not known.wants_message(ANSWER_SECONDS)
    assert known.wants_message(ASK_AGAIN_SECONDS) and known.take_question(ASK_AGAIN_SECONDS)
    assert not known.wants_message(ASK_AGAIN_SECONDS)
