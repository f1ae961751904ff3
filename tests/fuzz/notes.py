"""The notes in which integrations keep their frameworks' own forms.

An input's first byte picks a stored sample, and its lines take the place of the notes' data.
The history must be read or get a typed error. Then the paused turn goes on. A note can be valid
and still hold what the framework or the model refuses, so there an error counts only if our own
code ran into it.
"""

import asyncio
import io
import json
import sysconfig
import traceback
from pathlib import Path

import msgspec

import harness_replay as hr
from harness_replay.operations import import_session
from tests.fuzz.samples import SESSION
from tests.fuzz.targets import Target
from tests.integrations.shops import OpenAIShop, PydanticShop, approve_all
from tests.integrations.write_samples import SAMPLES

_PACKAGE = Path(hr.__file__).parent
_PYTHON = sysconfig.get_path("stdlib")
_SLOT = "the data of a note"
_PATIENCE_SECONDS = 15


class Notes(Target):
    patterns: tuple[str, ...]
    topics: str | tuple[str, ...]

    async def setup(self):
        self._samples, inputs = [], []
        for path in sorted(path for pattern in self.patterns for path in SAMPLES.glob(pattern)):
            records, notes = [json.loads(line) for line in path.read_bytes().splitlines()], []
            for body in (record.get("body", {}) for record in records):
                if body.get("topic", "").startswith(self.topics):
                    notes.append(msgspec.json.encode(body["data"]))
                    body["data"] = _SLOT
            around = msgspec.json.Encoder().encode_lines(records).split(msgspec.json.encode(_SLOT))
            inputs.append(bytes([len(inputs)]) + b"\n".join(notes))
            self._samples.append((path.stem, around, notes))
        return inputs

    async def read(self, options, data):
        name, around, notes = self._samples[options % len(self._samples)]
        given = data.split(b"\n")[: len(notes)]
        pieces = zip(around, [*given, *notes[len(given) :], b""], strict=True)
        export = io.BytesIO(b"".join(before + note for before, note in pieces))
        async with asyncio.timeout(_PATIENCE_SECONDS), hr.connect("memory:") as harness:
            if await self.attempt(import_session(harness, export)) is None:
                return
            async with harness.session(SESSION) as session:
                await approve_all(session)
                if await self.attempt(self.history_of(harness, session, name)) is not None:
                    self.outcomes["read whole"] += 1
                    await self._go_on(session)

    def is_expected(self, error):
        """A framework's own form is checked by trying it, so any cause will do."""
        return isinstance(error, hr.ReplayDecodeError) or super().is_expected(error)

    async def _go_on(self, session):
        try:
            await self.go_on(session)
        except hr.HarnessError as error:
            self.outcomes[type(error).__name__] += 1
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if not _is_in_python_itself(frame)][-1]
            if Path(last.filename).is_relative_to(_PACKAGE) and not last.line.startswith("raise "):
                raise
            self.outcomes["refused by the framework or the model"] += 1
        else:
            self.outcomes["went on"] += 1

    async def go_on(self, session):
        await self.shop.run(session)
        await self.shop.run(session, "thanks")


def _is_in_python_itself(frame):
    return frame.filename.startswith(_PYTHON) and "site-packages" not in frame.filename


class PydanticAi(Notes):
    patterns, topics = ("pydantic_ai.v?.jsonl",), "pydantic_ai."

    async def setup(self):
        self.shop = PydanticShop()
        return await super().setup()

    async def history_of(self, harness, session, name):
        from harness_replay.integrations.pydantic_ai import Journal

        self.shop.requests.clear()
        return await Journal(session).messages()


class OpenAiAgents(Notes):
    patterns, topics = ("openai_agents.v?.jsonl",), "openai_agents."

    async def setup(self):
        self.shop = OpenAIShop()
        return await super().setup()

    async def history_of(self, harness, session, name):
        from harness_replay.integrations.openai_agents import JournalSession

        self.shop.requests.clear()
        return await JournalSession(session).get_items()


class LangGraph(Notes):
    patterns, topics = ("langgraph.*",), ("langgraph.", "langgraph_saver.")

    async def history_of(self, harness, session, name):
        from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

        from harness_replay.integrations.langgraph import JournalSaver

        # By default the serializer would call any class that an input names.
        serde = JsonPlusSerializer(allowed_msgpack_modules=None)
        self._saver = JournalSaver(harness, serde=serde)
        return [
            saved async for saved in self._saver.alist({"configurable": {"thread_id": SESSION}})
        ]

    async def go_on(self, session):
        from harness_replay.integrations.langgraph import run
        from tests.integrations.langgraph_shop import Model, noting, shop

        graph = shop(Model(), noting(len), checkpointer=self._saver)
        for begin in (session.resume, lambda: session.turn("thanks")):
            async with begin() as turn:
                await run(graph, turn)


class SdkLoops(Notes):
    """The providers' own clients, against the strict mock on loopback."""

    patterns, topics = ("sdk.*",), "sdk."

    async def setup(self):
        from tests.integrations.sdk_loops import LOOPS
        from tests.support.providers import Provider, shop_model

        enter, self._loops = self.closing.enter_async_context, {}
        self._provider = await enter(Provider(shop_model))
        for api, loop in LOOPS.items():
            self._loops[api] = loop(await enter(loop.connect(self._provider)))
        return await super().setup()

    async def history_of(self, harness, session, name):
        """A loop reads its history inside a turn."""
        self._provider.requests.clear()
        self._loop = self._loops[name.rpartition(".")[2]]
        return ()

    async def go_on(self, session):
        tools = dict.fromkeys(("lookup", "refund", "photo"), _tool)
        for begin in (session.resume, lambda: session.turn("thanks")):
            async with begin() as turn:
                await self._loop.run(turn, tools)


async def _tool(**arguments):
    return "ok"
