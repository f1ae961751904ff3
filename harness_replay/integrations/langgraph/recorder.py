"""One run's replies: their keys, their recording, and the messages that people see."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from langchain.agents.middleware import ModelResponse
from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.runtime import get_runtime

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations.langgraph import values
from harness_replay.integrations.langgraph.messages import public
from harness_replay.integrations.langgraph.notes import Said

current: ContextVar["Recorder | None"] = ContextVar("harness_replay.langgraph", default=None)
# The key of the tool that this code runs in. What an agent says in there is not shown.
inside_tool: ContextVar[str | None] = ContextVar("harness_replay.langgraph.tool", default=None)
streaming: ContextVar[seam.ModelClaim | None] = ContextVar("harness_replay.claim", default=None)


class _Reply(NamedTuple):
    key: str
    hidden: bool
    # The step that shows it, and the text that people see there.
    step_id: str | None
    text: str


class Recorder:
    """A reply's key is its number in the turn, which a re-run comes to as well.

    A task that runs again after a crash must come to the key that it had, so each reply's note
    names its task.
    """

    def __init__(self, turn: hr.Turn, serde: SerializerProtocol, said: Iterable[Said]) -> None:
        self.turn = turn
        self.serde = serde
        self._keys_by_task: dict[str, str] = {}
        self._taken: set[str] = set()
        self._replies: dict[str | None, _Reply] = {}
        # By a task's attempt, the numbers of its calls that are under way or have a reply.
        self._numbers: defaultdict[str, set[int]] = defaultdict(set)
        self._last_shown: dict[str, str] = {}
        # By namespace, which of a node's parallel tasks it is, as in "[2]".
        self.branches: dict[str, str] = {}
        self._showing = asyncio.Lock()
        self.last_reply: AIMessage | None = None
        for note in said:
            self._remember(note, values.load_messages(serde, note.messages))

    def rewind(self) -> None:
        """The graph is about to be resumed, and its interrupted tasks run from the top."""
        self._numbers.clear()
        self._last_shown.clear()

    def _remember(self, note: Said, messages: Sequence[BaseMessage]) -> None:
        if note.key is not None:
            self._taken.add(note.key)
            if note.task is not None:
                self._keys_by_task[note.task] = note.key
            for message in messages:
                if isinstance(message, AIMessage):
                    self._replies[message.id] = _Reply(
                        note.key, note.hidden, note.shown_by, str(message.text)
                    )
                    self.last_reply = message

    def _new_key(self, stem: str) -> str:
        keys = (f"{stem}-{number}" for number in itertools.count(1))
        self._taken.add(key := next(key for key in keys if key not in self._taken))
        return key

    def key_of_call(self, message: AIMessage, call: ToolCall) -> str | None:
        """The key of a call's gate and start. None if the reply is not of this turn."""
        if (reply := self._replies.get(message.id)) is None:
            return None
        calls = list(enumerate(message.tool_calls, 1))
        same = [n for n, other in calls if other == call]
        same = same or [n for n, other in calls if other["id"] == call["id"]]
        return f"{reply.key}.{same[0]}" if same else None

    def find_call(self, messages: Sequence[object], call: ToolCall) -> str | None:
        for message in reversed(messages):
            if isinstance(message, AIMessage) and (key := self.key_of_call(message, call)):
                return key
        return None

    async def call_model(
        self, request: object, call: Callable[[], Awaitable[ModelResponse[Any]]], *, hidden: bool
    ) -> ModelResponse[Any]:
        if streaming.get() is not None:  # A `JournalModel` under the middleware.
            return await call()
        info, tool = get_runtime().execution_info, inside_tool.get()
        assert info is not None
        nodes = self._nodes_in(info.checkpoint_ns)
        stem = f"{tool}/" if tool else "".join(f"{node}." for node in nodes[:-1])
        stem += nodes[-1] if hidden else "reply"
        caller = f"{info.task_id} {stem}"
        # A node that its retry policy runs again asks again, as it does with no journal.
        attempt = caller if info.node_attempt == 1 else f"{caller} try {info.node_attempt}"
        numbers = self._numbers[attempt]
        numbers.add(number := next(n for n in itertools.count() if n not in numbers))
        task = f"{attempt} {number}"
        if task not in self._keys_by_task:
            self._keys_by_task[task] = self._new_key(stem)
        key, hidden = self._keys_by_task[task], hidden or tool is not None
        claim = seam.ModelClaim(self.turn, key, request, exact=Said)
        outer = streaming.set(None if hidden else claim)
        try:
            if stored := await claim.begin():
                assert isinstance(stored.exact, Said)
                note = stored.exact
                structured = note.structured and values.load(self.serde, note.structured)
                response = ModelResponse(
                    values.load_messages(self.serde, note.messages), structured
                )
            else:
                response = await call()
                note = self._note(response, key, task, hidden)
                await self._finish(claim, response, note, self._last_shown.get(caller))
        except Exception as error:
            numbers.discard(number)
            await claim.fail(error)
            raise
        finally:
            streaming.reset(outer)
            claim.abandon()
        if not hidden:
            self._last_shown[caller] = claim.step_id
        self._remember(note, response.result)
        return response

    def _nodes_in(self, ns: str) -> list[str]:
        """Tasks that run side by side count apart, so their order makes no difference."""
        parts = ns.split("|")
        return [
            part.partition(":")[0] + self.branches.get("|".join(parts[: depth + 1]), "")
            for depth, part in enumerate(parts)
        ]

    def _note(self, response: ModelResponse[Any], key: str, task: str, hidden: bool) -> Said:
        for place, message in enumerate(response.result):
            message.id = message.id or f"{self.turn.id}-{key}-{place}"
        structured = response.structured_response
        return Said(
            messages=values.dump(self.serde, response.result),
            key=key,
            task=task,
            structured=None if structured is None else values.dump(self.serde, structured),
            hidden=hidden,
        )

    async def _finish(
        self, claim: seam.ModelClaim, response: ModelResponse[Any], note: Said, earlier: str | None
    ) -> None:
        reply = next(each for each in response.result if isinstance(each, AIMessage))
        usage = None
        if used := reply.usage_metadata:
            usage = hr.Usage(input_tokens=used["input_tokens"], output_tokens=used["output_tokens"])
        await claim.finish(
            hr.Message("assistant", []) if note.hidden else public(reply),
            exact=note,
            model=reply.response_metadata.get("model_name"),
            usage=usage,
            # A middleware that asks again has turned the earlier reply down.
            events=[hr.MessagesRetracted(event_ids=[earlier])] if earlier else [],
        )

    async def show(self, messages: Sequence[object], *, is_root: bool) -> None:
        """Store what the graph has added to its messages, unless it is stored."""
        async with self._showing:
            reply = None
            for message in messages:
                if isinstance(message, AIMessage):
                    reply = message
                    known = self._replies.get(message.id)
                    if is_root and (known is None or known.hidden):
                        await self._store(message, self._new_key("message"), is_reply=True)
                    elif known and not known.hidden and message is messages[-1]:
                        await self._show_rewritten(message, known)
                elif isinstance(message, ToolMessage) and reply is not None:
                    known = self._replies.get(reply.id)
                    call = ToolCall(id=message.tool_call_id, name="", args={})
                    if known and not known.hidden and (key := self.key_of_call(reply, call)):
                        await self._store(message, f"{key} result", is_reply=False)

    async def _show_rewritten(self, message: AIMessage, known: _Reply) -> None:
        """A guardrail's version of the latest reply takes its place. Its calls keep their keys."""
        if known.step_id is not None and known.text != message.text:
            note = Said(messages=values.dump(self.serde, [message]), key=known.key)
            retraction = hr.MessagesRetracted(event_ids=[known.step_id])
            key = f"{known.step_id} rewritten"
            await seam.store_step(self.turn, [public(message)], note, key=key, events=[retraction])
            self._remember(note, [message])

    async def _store(self, message: BaseMessage, key: str, *, is_reply: bool) -> None:
        if not seam.has_step(self.turn, key):
            note = Said(messages=values.dump(self.serde, [message]), key=key if is_reply else None)
            await seam.store_step(self.turn, [public(message)], note, key=key)
            self._remember(note, [message])


class Branches(AsyncCallbackHandler):
    """Notes which `Send`, or which call of a `@task`, each task stands for."""

    run_inline = True

    def __init__(self, recorder: Recorder) -> None:
        self._branches = recorder.branches

    async def on_chain_start(self, *args: Any, **kwargs: Any) -> None:
        metadata = kwargs.get("metadata") or {}
        if places := [part for part in metadata.get("langgraph_path", ()) if type(part) is int]:
            self._branches[metadata["langgraph_checkpoint_ns"]] = str(places)

    async def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        """The base class raises here."""


class Tokens(AsyncCallbackHandler):
    """Sends a model's tokens to live readers before the model's call returns."""

    run_inline = True

    def __init__(self, turn: hr.Turn, nodes: Collection[str]) -> None:
        self._turn = turn
        self._nodes = nodes
        self._runs: set[object] = set()

    async def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        if (kwargs.get("metadata") or {}).get("langgraph_node") in self._nodes:
            self._runs.add(kwargs["run_id"])

    async def on_llm_new_token(self, token: Any, **kwargs: Any) -> None:
        target = streaming.get() or (self._turn if kwargs["run_id"] in self._runs else None)
        if target is not None and isinstance(chunk := kwargs.get("chunk"), ChatGenerationChunk):
            for block in public(chunk.message).blocks:
                if isinstance(block, hr.TextBlock):
                    target.delta(block.text)
                elif isinstance(block, hr.ThinkingBlock):
                    target.delta(block.text, channel="thinking")
