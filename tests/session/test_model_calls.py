import asyncio
import json
import random

import msgspec
import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.events.model_calls import MODEL_CALL_TOPIC
from harness_replay.harness import journals_of

TOOLS = [{"name": f"tool_{n}", "description": f"Does thing {n}. " * 12} for n in range(20)]


def as_json(value):
    return msgspec.json.decode(msgspec.json.encode(value))


async def reply(request):
    return hr.Message.assistant("Here is an answer that is long enough to be referred to.")


async def chat(harness, turns, *, limit=None, reopen=10):
    sent = []
    for first in range(0, turns, reopen):
        async with harness.session("chat") as session:
            for n in range(first, min(turns, first + reopen)):
                async with session.turn(f"Question {n}, which has some words in it.") as turn:
                    request = {"tools": TOOLS, "messages": await turn.history(limit=limit)}
                    sent.append(as_json(request))
                    await turn.model("reply", reply, request)
    return sent


async def calls_of(harness, **options):
    return [call async for call in harness.model_calls("chat", **options)]


async def stored_bytes(harness):
    return b"\n".join([record.body async for record in journals_of(harness).stored("chat")])


async def test_a_window_leaves_the_next_writer_a_short_chain_to_read(connect):
    harness = await connect("memory:")
    await chat(harness, 80, limit=20, reopen=80)
    bases = {}
    async for record, seq in journals_of(harness).records("chat", 1):
        if getattr(getattr(record, "event", None), "topic", None) == MODEL_CALL_TOPIC:
            base = record.event.data.get("base")
            bases[seq] = [] if base is None else [*bases[base[0]], base[0]]
    assert 8 < max(map(len, bases.values())) <= 16


@pytest.mark.parametrize("limit", [None, 4])
async def test_every_request_comes_back_in_order_and_by_seq(harness, limit):
    sent = await chat(harness, 24, limit=limit)
    calls = await calls_of(harness)
    assert [call.request for call in calls] == sent
    for call in calls[::7]:
        assert (await harness.model_call("chat", call.seq)).request == call.request
    assert await calls_of(harness, after=calls[4].seq) == calls[5:]
    for seq in (0, 1, calls[0].seq - 1, calls[0].seq + 1, 10**9):
        assert await harness.model_call("chat", seq) is None


async def test_a_call_has_its_model_usage_times_and_error(harness, session):
    async def refuse(request):
        raise ConnectionError("overloaded")

    async def stream(request):
        turn.delta("Hi")
        request["changed"] = "after it was sent"
        return hr.ModelReply(hr.Message.assistant("Hi"), "m-1", hr.Usage(input_tokens=3))

    async with session.turn("Hello") as turn:
        with pytest.raises(ConnectionError):
            await turn.model("reply", refuse, {"n": 1})
        await turn.model("reply", stream, {"n": 2})
    failed, done = await calls_of(harness)
    assert (failed.error, failed.reply) == ("ConnectionError: overloaded", None)
    assert (failed.request, done.request) == ({"n": 1}, {"n": 2})
    assert (done.model, done.usage.input_tokens, done.reply.text) == ("m-1", 3, "Hi")
    assert done.started_at <= done.first_token_at <= done.ended_at
    assert await harness.model_call("chat", failed.seq) == failed
    steps = [seq async for event, seq in harness.history("chat") if type(event) is hr.StepDone]
    assert steps == [done.seq]


def _changed(value, dice, depth=0):
    """Values that compare equal in Python and differ in JSON are the likely mistakes."""
    if depth > 10 or dice.random() < 0.15:
        scalars = [0, 1, True, False, None, 1.0, "", "é\n" * 20, "x" * 40]
        return dice.choice([*scalars, [3, 1, 1], [[0]], {}, [], {"a": ["y" * 30, 2], "b": 1}])
    if isinstance(value, list):
        items = [_changed(v, dice, depth + 1) if dice.random() < 0.3 else v for v in value]
        items.insert(dice.randint(0, len(items)), _changed([], dice, depth + 4))
        return items[dice.random() < 0.4 :]
    if isinstance(value, dict):
        items = [(k, _changed(v, dice, depth + 1)) for k, v in value.items()]
        items.insert(dice.randint(0, len(items)), (dice.choice("abcdef"), [len(items)]))
        return dict(items[dice.random() < 0.3 :])
    return {"a": value}


@pytest.mark.parametrize("seed", range(4))
async def test_any_series_of_requests_comes_back_exactly(connect, seed):
    harness, dice, sent, value = await connect("memory:"), random.Random(seed), [], {}
    for _ in range(4):
        async with harness.session("chat") as session, session.turn("x" * 40) as turn:
            for n in range(20):
                for _ in range(3):
                    value = _changed(value, dice)
                sent.append([value])
                await turn.model(f"reply-{n}", reply, sent[-1])
    assert json.dumps([call.request for call in await calls_of(harness)]) == json.dumps(sent)


async def test_parallel_subagents_keep_their_own_requests(harness, session):
    async def helper(name):
        async with turn.subagent(name, f"Look into {name}") as child:
            for n in range(3):
                await child.model(f"reply-{n}", reply, {"tools": TOOLS, "who": name, "n": n})

    async with session.turn("Go") as turn:
        await asyncio.gather(*map(helper, "abc"))
    got = sorted((call.request["who"], call.request["n"]) for call in await calls_of(harness))
    assert got == [(name, n) for name in "abc" for n in range(3)]


@pytest.mark.parametrize("limit", [None, 10])
async def test_requests_add_little_and_can_be_turned_off(limit):
    sizes = {}
    for record in (True, False):
        async with hr.connect("memory:", record_requests=record) as harness:
            await chat(harness, 120, limit=limit, reopen=40)
            sizes[record] = len(await stored_bytes(harness))
            assert ((await calls_of(harness))[-1].request is not None) == record
    assert sizes[True] < 1.3 * sizes[False]


async def test_one_request_of_a_long_session_takes_few_reads(connect, monkeypatch):
    harness = await connect("memory:")
    sent = await chat(harness, 400, limit=4, reopen=400)
    last = (await calls_of(harness))[-1]
    journals, ranges = journals_of(harness), []
    sparse = journals.sparse
    monkeypatch.setattr(journals, "sparse", lambda *a: ranges.append(a[2] - a[1]) or sparse(*a))
    assert (await harness.model_call("chat", last.seq)).request == sent[-1]
    assert sum(ranges) < last.seq / 4


async def test_a_history_may_outgrow_the_limit_of_a_record(connect):
    harness = await connect("memory:", record_bytes=12_000)
    sent = await chat(harness, 60)
    assert len(json.dumps(sent[-1])) > 12_000
    assert (await calls_of(harness))[-1].request == sent[-1]


async def test_a_request_that_fits_no_record_costs_only_itself(connect, caplog):
    harness = await connect("memory:", record_bytes=4000)
    async with harness.session("chat") as session, session.turn("Hi") as turn:
        await turn.model("reply", reply, {"text": "x" * 5000})
    assert [call.request for call in await calls_of(harness)] == [None]
    assert "without its request" in caplog.text


async def test_a_request_with_no_json_form_is_refused_before_the_call(session):
    async with session.turn("Hi") as turn:
        with pytest.raises(hr.InvalidEventError, match="no JSON form"):
            await turn.model("reply", pytest.fail, {"client": object()})


async def test_credentials_are_hidden_and_nothing_else_is(harness, session):
    kept = {"max_tokens": 5, "schema": {"api_key": {"type": "string"}}, "text": '"api_key":"a"'}
    request = {
        "api_key": "s3cret",
        "extra_headers": {"Authorization": "Bearer s3cret", "Helicone-Auth": "s3cret", "B": "1"},
        "headers": [["x-portkey-virtual-key", 's3"cret'], ["accept", "json"]],
        "servers": [{"authorization_token": "s3cret", "aws_secret_access_key": "s3cret"}],
        **kept,
    }
    async with session.turn("Hi") as turn:
        await turn.model("reply", reply, request)
    assert b'cret"' not in await stored_bytes(harness)
    (call,) = await calls_of(harness)
    assert call.request.items() >= kept.items()
    assert (call.request["extra_headers"]["B"], call.request["headers"][1][1]) == ("1", "json")


async def test_requests_survive_an_export_under_another_id(connect, tmp_path):
    harness = await connect("memory:")
    sent = await chat(harness, 5)
    await operations.export_session(harness, "chat", tmp_path / "chat.jsonl")
    await operations.import_session(harness, tmp_path / "chat.jsonl", session_id="copy")
    assert [call.request async for call in harness.model_calls("copy")] == sent
