"""History that each framework stored by itself becomes turns, and the conversation goes on."""

import asyncio
import contextlib
import json
import random
import sqlite3
from datetime import UTC, datetime

import pytest
from agents import Runner, SQLiteSession
from agents.extensions.memory import AdvancedSQLiteSession
from click.testing import CliRunner
from pydantic_ai import messages as ai

import harness_replay as hr
from harness_replay.cli import main
from harness_replay.cli.histories import kind_of
from harness_replay.integrations.openai_agents import (
    JournalSession,
    import_sqlite_session,
    sqlite_session_ids,
)
from harness_replay.integrations.pydantic_ai import import_messages
from tests.integrations.shops import OpenAIShop, prompts, told

PROMPTS = ["lookup:1 lookup:2", "thanks", "lookup:3"]
THEN = datetime(2024, 5, 6, 7, 8, 9, tzinfo=UTC)


def sql(path, statement, *values):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, values).fetchall()


async def database(path, name="chat", **options):
    with contextlib.closing(SQLiteSession(name, path, **options)) as theirs:
        for prompt in PROMPTS:
            await Runner.run(OpenAIShop().agent, prompt, session=theirs)
        return await theirs.get_items()


@pytest.fixture
async def saved(shop, framework, tmp_path):
    """A file with three turns from some time ago, and the function that imports it."""
    path = tmp_path / "saved"
    if framework == "openai_agents":
        await database(path)
        sql(path, "UPDATE agent_messages SET created_at = '2024-05-06 07:08:09'")
        return path, lambda harness, name="chat": import_sqlite_session(
            harness, path, "chat", session_id=name
        )
    history = []
    for prompt in PROMPTS:
        history = (await shop.agent.run(prompt, message_history=history)).all_messages()
    for stamped in (*history, *(part for message in history for part in message.parts)):
        if hasattr(stamped, "timestamp"):
            stamped.timestamp = THEN
    path.write_bytes(ai.ModelMessagesTypeAdapter.dump_json(history))
    return path, lambda harness, name="chat": import_messages(harness, path, name)


async def test_messages_become_turns_with_their_calls_and_times(saved, shop, harness):
    await saved[1](harness)
    turns = (await harness.transcript("chat")).turns
    assert [(turn.messages[0].text, turn.status) for turn in turns] == [
        (prompt, "done") for prompt in PROMPTS
    ]
    assert [(call.arguments, call.state, call.result.text) for call in turns[0].tool_calls] == [
        ({"order": order}, "done", f"lookup {order} ok") for order in (1, 2)
    ]
    assert {event.created_at async for event, _ in harness.history("chat")} == {THEN}
    assert "SECRET" not in str(turns)
    async with harness.session("chat") as session:
        await shop.run(session, "more")
    assert prompts(shop) == [*PROMPTS, "more"]
    assert told(shop) == [f"lookup {order} ok" for order in (1, 2, 3)]


@pytest.mark.parametrize("first", [0, 2])
async def test_an_imported_turn_can_be_regenerated(saved, shop, harness, first):
    await saved[1](harness)
    async with harness.session("chat") as session:
        turns = (await session.transcript()).turns[first:]
        taken = hr.MessagesRetracted(event_ids=[e.event_id for t in turns for e in t.events])
        async with session.turn("edited", events=[taken]) as turn:
            await shop.run(turn)
    assert (prompts(shop), len(told(shop))) == ([*PROMPTS[:first], "edited"], first)


async def test_a_call_that_never_got_its_result_is_answered(saved, framework, shop, harness):
    path, bring_in = saved
    if framework == "openai_agents":
        sql(path, "DELETE FROM agent_messages WHERE id > (SELECT max(id) - 2 FROM agent_messages)")
    else:
        path.write_text(json.dumps(json.loads(path.read_text())[:-2]))
    await bring_in(harness)
    async with harness.session("chat") as session:
        assert (await session.transcript()).turns[-1].status == "interrupted"
        await shop.run(session, "well?")
    assert told(shop)[-1].startswith("Outcome unknown")


async def test_an_import_never_replaces_a_session(saved, harness):
    await saved[1](harness)
    with pytest.raises(hr.SessionExistsError):
        await saved[1](harness)


JUNK = [None, "", "x", "\ud800", -1, 2**70, 1e308, True, [], {}, [[]], {"kind": "request"}]
JUNK += ["0001-01-01T00:00:00+23:00", "user", "function_call", "tool-return", "response"]


def mutated(chance, value):
    if not (isinstance(value, (dict, list)) and value) or chance.random() < 0.1:
        return chance.choice(JUNK)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.2:
        del value[key]
    else:
        value[key] = mutated(chance, value[key])
    return value


def spoil(chance, path, framework):
    if chance.random() < 0.25:
        data = bytearray(path.read_bytes())
        for _ in range(chance.randrange(1, 30)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        path.write_bytes(data[: chance.choice([len(data), chance.randrange(len(data))])])
    elif framework == "pydantic_ai":
        path.write_text(json.dumps(mutated(chance, json.loads(path.read_text()))))
    else:
        number, text = chance.choice(sql(path, "SELECT id, message_data FROM agent_messages"))
        at = chance.choice([None, None, 1e9, 1e300, "soon", b"\xff", "9999-12-31 23:59:59-23:00"])
        text = json.dumps(mutated(chance, json.loads(text)))
        change = "UPDATE agent_messages SET message_data = ?, created_at = ? WHERE id = ?"
        sql(path, change, text, at, number)


async def test_a_spoilt_file_is_imported_whole_or_refused(saved, framework, connect):
    (path, bring_in), harness = saved, await connect("memory:")
    sound, refused = path.read_bytes(), 0
    for seed in range(200):
        for leftover in path.parent.glob("saved-*"):
            leftover.unlink()
        path.write_bytes(sound)
        spoil(random.Random(seed), path, framework)
        try:
            await bring_in(harness, name := f"seed-{seed}")
        except hr.InvalidExportError:
            refused += 1
            assert await harness.store.tip(name) == 0
        else:
            turns = (await harness.transcript(name)).turns
            assert {turn.status for turn in turns} <= {"done", "interrupted"}, seed
    assert 20 < refused < 180


async def test_the_items_come_back_exactly(harness, tmp_path):
    items = await database(path := tmp_path / "a?#.db", messages_table="said")
    with pytest.raises(hr.InvalidExportError, match="name the table 'said'"):
        await sqlite_session_ids(path)
    await import_sqlite_session(harness, path, "chat", table="said")
    async with harness.session("chat") as session:
        assert await JournalSession(session).get_items() == items


async def test_a_message_that_no_reader_would_see_is_refused(harness, tmp_path):
    await database(path := tmp_path / "db")
    sql(path, "UPDATE agent_messages SET message_data = ? WHERE id = 2", '{"role": "Assistant"}')
    with pytest.raises(hr.InvalidExportError, match=r"row 2 .* role 'Assistant'"):
        await import_sqlite_session(harness, path, "chat")


async def test_only_the_main_branch_is_imported(harness, tmp_path):
    theirs = AdvancedSQLiteSession(session_id="chat", db_path=tmp_path / "db", create_tables=True)
    with contextlib.closing(theirs):
        for prompt in ("one", "two"):
            await Runner.run(OpenAIShop().agent, prompt, session=theirs)
        await theirs.create_branch_from_turn(2, "other")
        await Runner.run(OpenAIShop().agent, "elsewhere", session=theirs)
        await import_sqlite_session(harness, tmp_path / "db", "chat")  # While it is open.
    turns = (await harness.transcript("chat")).turns
    assert [turn.messages[0].text for turn in turns] == ["one", "two"]


@pytest.mark.parametrize(("run_id", "turns"), [("first", ["go"]), ("second", ["go", "and"])])
async def test_text_beside_results_is_a_prompt_only_in_a_new_run(harness, tmp_path, run_id, turns):
    history = [
        ai.ModelRequest([ai.UserPromptPart("go")], run_id="first"),
        ai.ModelResponse([ai.ToolCallPart("f", {}, "c")], run_id="first"),
        ai.ModelRequest(
            [ai.ToolReturnPart("f", "ok", "c"), ai.UserPromptPart("and")], run_id=run_id
        ),
        ai.ModelResponse([ai.TextPart("Done.")], run_id=run_id),
    ]
    (path := tmp_path / "m.json").write_bytes(ai.ModelMessagesTypeAdapter.dump_json(history))
    await import_messages(harness, path, "chat")
    stored = (await harness.transcript("chat")).turns
    assert [turn.messages[0].text for turn in stored] == turns
    assert stored[0].tool_calls[0].result.text == "ok"


async def command(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, ["import", *map(str, arguments)])


async def test_the_command_tells_the_kinds_of_file_apart(saved, framework, tmp_path):
    if framework == "pydantic_ai":
        saved[0].write_text(saved[0].read_text(), encoding="utf-16")
    done = await command(tmp_path / "new", saved[0], "--as", "mine", "--json")
    assert (done.exit_code, json.loads(done.stdout)["session_id"]) == (0, "mine")


async def test_the_command_goes_on_past_a_session_that_it_cannot_import(tmp_path):
    path, store = tmp_path / "db", tmp_path / "new"
    for name in ("bad", "good"):
        await database(path, name)
    sql(path, "UPDATE agent_messages SET message_data = '{' WHERE id = 3")
    assert "pick it with --session" in (await command(store, path, "--as", "x")).stderr
    done = await command(store, path)
    assert done.exit_code != 0 and "row 3 of agent_messages" in done.stderr
    async with hr.connect(store) as harness:
        assert [info.id for info in await harness.sessions()] == ["good"]


def dumped(messages):
    return ai.ModelMessagesTypeAdapter.dump_json(messages).decode()


def exchange(prompt, conversation="c"):
    return [
        ai.ModelRequest([ai.UserPromptPart(prompt)], conversation_id=conversation),
        ai.ModelResponse([ai.TextPart(f"re {prompt}")], conversation_id=conversation),
    ]


ONE, TWO = exchange("é"), exchange("two")
BOTH = dumped(ONE + TWO)
SAVED_AS = {
    "new messages of each run": f"{dumped(ONE)}\r\n\r\n{dumped(TWO)}\r\n",
    "with no line break": dumped(ONE) + dumped(TWO),
    "all messages of each run": f"{dumped(ONE)}\n{BOTH}\n",
    "one a line": "\n".join(map(json.dumps, json.loads(BOTH))),
    "in an object": json.dumps({"user": 7, "messages": json.loads(BOTH)}, indent=2),
    "as text in an object": json.dumps({"messages": BOTH}),
    "as text": json.dumps(BOTH),
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", SAVED_AS)
async def test_messages_are_read_as_people_save_them(harness, tmp_path, form, encoding):
    (path := tmp_path / "log").write_bytes(SAVED_AS[form].encode(encoding))
    assert await kind_of(path) == "messages"
    await import_messages(harness, path, "chat")
    shown = (await harness.transcript("chat")).messages()
    assert [message.text for message in shown] == ["é", "re é", "two", "re two"]


@pytest.mark.parametrize("later", [exchange("hi", "other"), ONE + exchange("a branch")])
async def test_two_conversations_in_one_file_are_not_run_together(harness, tmp_path, later):
    (path := tmp_path / "log").write_bytes(f"{BOTH}\n\n{dumped(later)}".encode())
    with pytest.raises(hr.InvalidExportError, match="line 3: another conversation"):
        await import_messages(harness, path, "chat")
