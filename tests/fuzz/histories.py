"""The files in which frameworks keep a history. An import is whole and readable, or absent."""

import contextlib
import json
import sqlite3

import harness_replay as hr
from tests.fuzz.samples import SESSION
from tests.fuzz.targets import SEAL, Target
from tests.integrations.shops import OpenAIShop, PydanticShop

_PICTURE = "data:image/png;base64,iVBORw0KGgo="


class History(Target):
    async def read(self, options, data):
        path = self.directory / "saved"
        path.unlink(missing_ok=True)
        self.save(path, options, data)
        async with hr.connect("memory:") as harness:
            if await self.attempt(self.import_file(harness, path)) is None:
                assert await harness.sessions() == []
                return
            assert await self.read_every_way(harness, SESSION) is not None
            async with harness.session(SESSION) as session:
                await self.history_of(session)

    def save(self, path, options, data):
        path.write_bytes(data)


class SqliteSession(History):
    """Sealed, an input is rows of a time, a tab and an item. Otherwise it is the database."""

    async def setup(self):
        from agents import Runner

        result = await Runner.run(OpenAIShop().agent, "lookup:1")
        content = [
            {"type": "input_text", "text": "See"},
            {"type": "input_image", "image_url": _PICTURE},
            {"type": "input_file", "file_data": _PICTURE, "filename": "a.png"},
        ]
        others = [
            {"role": "user", "content": content},
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "q"}},
            {"type": "custom_tool_call", "call_id": "c", "name": "run", "input": "ls"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": content[:2]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        ]
        inputs = [
            bytes([SEAL]) + b"".join(b"2024-05-06 07:08:09\t%b\n" % _json(item) for item in items)
            for items in (result.to_input_list(), others)
        ]
        self.save(path := self.directory / "whole", SEAL, inputs[0][1:])
        return [*inputs, b"\0" + path.read_bytes()]

    def save(self, path, options, data):
        if not options & SEAL:
            super().save(path, options, data)
            return
        rows = [line.partition(b"\t")[::2] for line in data.splitlines()]
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.executescript("""
                PRAGMA page_size = 512; PRAGMA synchronous = OFF;
                CREATE TABLE agent_messages (
                    id INTEGER PRIMARY KEY, session_id TEXT, created_at TIMESTAMP, message_data TEXT
                )""")
            insert = "INSERT INTO agent_messages VALUES (NULL, 'chat', CAST(? AS TEXT), ?)"
            with connection:
                connection.executemany(insert, rows)

    async def import_file(self, harness, path):
        from harness_replay.integrations import openai_agents

        await openai_agents.sqlite_session_ids(path)
        return await openai_agents.import_sqlite_session(harness, path, SESSION)

    async def history_of(self, session):
        from harness_replay.integrations.openai_agents import JournalSession

        return await JournalSession(session).get_items()


class MessageJson(History):
    async def setup(self):
        from pydantic_ai import messages as ai

        picture = ai.BinaryContent(b"\x89PNG", media_type="image/png")
        content = ["See", picture, ai.ImageUrl("https://example.com/a.png")]
        parts = [ai.ThinkingPart("Hm"), ai.FilePart(picture), ai.ToolCallPart("f", '{"a":1}', "c")]
        others = [
            ai.ModelRequest([ai.UserPromptPart(content)]),
            ai.ModelResponse(parts),
            ai.ModelRequest([ai.ToolReturnPart("f", "Again", "c", outcome="retried")]),
            ai.ModelResponse([ai.ToolCallPart("f", {}, "d")]),
            ai.ModelRequest([ai.ToolReturnPart("f", {"a": [1]}, "d"), ai.UserPromptPart("Next")]),
        ]
        result = await PydanticShop().agent.run("lookup:1")
        return [
            b"\0" + ai.ModelMessagesTypeAdapter.dump_json(m)
            for m in (result.all_messages(), others)
        ]

    async def import_file(self, harness, path):
        from harness_replay.integrations.pydantic_ai import import_messages

        return await import_messages(harness, path, SESSION)

    async def history_of(self, session):
        from harness_replay.integrations.pydantic_ai import Journal

        return await Journal(session).messages()


def _json(value):
    return json.dumps(value).encode()
