"""`JournalSession` against the SDK's own `SQLiteSession`."""

import asyncio
import json
import random
from pathlib import Path

import pytest
from agents import Runner, Session, SessionSettings, SQLiteSession

import harness_replay as hr
from harness_replay.integrations.openai_agents import JournalSession
from tests.integrations.shops import OpenAIShop, approve_all, prompts

TEXTS = ["", "hi", "hi", "né 😀", "\0\n\u2028", "half \ud800", "\\ud800", '"},{"', "x" * 3000]
LIMITS = [None, None, 0, 1, 2, 5, 1000, -1]
KINDS = ["message", "function_call", "function_call_output", "reasoning", "shell_call", "new", 7]
FIELDS = ["role", "content", "call_id", "id", "name", "arguments", "output", "summary", "status"]


def any_value(chance, depth=0):
    if depth < 3 and chance.random() < 0.3:
        values = [any_value(chance, depth + 1) for _ in range(chance.randrange(3))]
        keys = chance.sample(["text", "type", "filename", "z", 1], len(values))
        return chance.choice([values, tuple(values), dict(zip(keys, values, strict=True))])
    return chance.choice([*TEXTS, "user", "input_file", None, True, 1.0, 2**70, float("nan")])


def any_item(chance):
    text, call_id = chance.choice(TEXTS), f"call_{chance.randrange(3)}"
    odd = {field: any_value(chance) for field in chance.sample(FIELDS, 4)}
    return chance.choice(
        [
            {"role": chance.choice(["user", "system"]), "content": text},
            {"role": "assistant", "content": [{"type": "output_text", "text": text}], "id": "m"},
            {"type": "function_call", "call_id": call_id, "name": "f", "arguments": text},
            {"type": "function_call_output", "call_id": call_id, "output": text},
            {"type": chance.choice(KINDS), **odd},
        ]
    )


@pytest.mark.parametrize("seed", range(12))
async def test_it_behaves_as_sqlite_session_does(connect, target, tmp_path, seed):
    chance, harness = random.Random(seed), await connect(target)
    settings = SessionSettings(limit=chance.choice(LIMITS))
    theirs = SQLiteSession("chat", tmp_path / "theirs.db", session_settings=settings)
    session = await harness.session("chat")
    ours = [JournalSession(session, session_settings=settings) for _ in range(2)]
    for _ in range(120):
        if chance.random() < 0.05:
            await session.aclose()
            session = await harness.session("chat")
            ours = [JournalSession(session, session_settings=settings) for _ in range(2)]
        ((name, *arguments),) = chance.choices(
            [
                ("add_items", [any_item(chance) for _ in range(chance.randrange(5))]),
                ("get_items", chance.choice(LIMITS)),
                ("pop_item",),
                ("clear_session",),
            ],
            weights=[8, 8, 6, 1],
        )
        got = await getattr(chance.choice(ours), name)(*arguments)
        # As text, so that NaN equals itself and the order of keys counts.
        assert json.dumps(got) == json.dumps(await getattr(theirs, name)(*arguments))
    assert json.dumps(await ours[0].get_items(-1)) == json.dumps(await theirs.get_items(-1))
    theirs.close()


async def test_the_sdks_runner_takes_it_as_its_session(session):
    shop, ours, theirs = OpenAIShop(), JournalSession(session), SQLiteSession("chat")
    assert isinstance(ours, Session)
    for kept in (ours, theirs):
        for prompt in ("lookup:7", "thanks"):
            await Runner.run(shop.agent, prompt, session=kept)
    assert await ours.get_items() == await theirs.get_items()
    theirs.close()
    transcript = await session.transcript()
    assert [message.text for message in transcript.messages() if message.text] == [
        *("lookup:7", "Let me check. ", "All done. ", "thanks", "Hello there. ")
    ]
    assert [(call.name, call.status) for call in transcript.turns[0].tool_calls] == [
        ("lookup", "done")
    ]


@pytest.mark.parametrize("stream", [True, False])
async def test_run_stores_the_items_that_the_sdk_would(session, stream):
    shop, theirs = OpenAIShop(), SQLiteSession("chat")
    for prompt in ("lookup:1 refund:2 / refund:3", "thanks"):
        result = await Runner.run(shop.agent, prompt, session=theirs)
        while result.interruptions:
            state = result.to_state()
            state.approve(result.interruptions[0])
            result = await Runner.run(shop.agent, state, session=theirs)
        output = await shop.run(session, prompt, stream=stream)
        while output is None:
            await approve_all(session)
            output = await shop.run(session, stream=stream)
    assert await JournalSession(session).get_items() == await theirs.get_items()
    theirs.close()


async def test_each_pop_takes_one_item_out_of_the_transcript(session):
    shop, ours = OpenAIShop(), JournalSession(session)
    await shop.run(ours, "lookup:1 lookup:2")
    items = await ours.get_items()
    assert len(items) == 7
    while items:
        assert await ours.pop_item() == items.pop()
        assert await JournalSession(session).get_items() == items
        turns = (await session.transcript()).turns
        assert sum(len(m.blocks) for turn in turns for m in turn.messages) == len(items)


async def test_clearing_empties_the_transcript_and_the_next_run_starts_afresh(session):
    shop, ours = OpenAIShop(), JournalSession(session)
    await shop.run(ours, "refund:1")
    await approve_all(session)
    await shop.run(ours)
    await ours.clear_session()
    assert (await session.transcript()).messages() == []
    await shop.run(ours, "refund:2")
    await approve_all(session)
    await shop.run(ours)
    assert (prompts(shop), shop.ran) == (["refund:2"], ["refund:1", "refund:2"])


async def test_pops_at_once_each_get_another_item(session):
    await JournalSession(session).add_items([{"role": "user", "content": str(n)} for n in range(8)])
    popped = await asyncio.gather(*(JournalSession(session).pop_item() for _ in range(9)))
    assert [item and item["content"] for item in popped] == [*"76543210", None]


async def test_a_batch_with_a_bad_item_stores_nothing(session):
    ours = JournalSession(session)
    with pytest.raises(TypeError):
        await ours.add_items([{"role": "user", "content": "fine"}, {"content": object()}])
    assert await ours.get_items() == []


@pytest.mark.parametrize("method", ["get_items", "pop_item", "clear_session"])
async def test_damage_raises(connect, target, method):
    async with (await connect(target)).session("chat") as session:
        for text in ("one", "two", "three"):
            await JournalSession(session).add_items([{"role": "user", "content": text}])
    (journal,) = Path(target).rglob("*.jsonl")
    journal.write_bytes(journal.read_bytes().replace(b"two", b"tw0"))
    with pytest.raises(hr.ReplayReadError):
        async with (await connect(target)).session("chat") as session:
            await getattr(JournalSession(session), method)()


@pytest.mark.parametrize(
    ("topic", "data"),
    [("items", {"items": 3}), ("items", {"items": ["{broken"]}), ("removed", {"count": 1})],
)
async def test_a_note_that_makes_no_sense_raises(session, topic, data):
    note = hr.InternalNote(loop_id="main", topic=f"openai_agents.v1.{topic}", data=data)
    seq = await session.publish(note)
    ours = JournalSession(session)
    for _ in range(2):
        with pytest.raises(hr.ReplayDecodeError) as raised:
            await ours.get_items()
        assert raised.value.seq == seq
