"""Running a graph as a turn."""

import contextlib
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command
from pydantic_core import to_jsonable_python

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations.langgraph import start
from harness_replay.integrations.langgraph.interrupts import Gates, current_gates
from harness_replay.integrations.langgraph.messages import says_nothing
from harness_replay.integrations.langgraph.notes import NOTES, Begun, Finished, Said
from harness_replay.integrations.langgraph.recorder import Recorder, Tokens, current, inside_tool
from harness_replay.integrations.langgraph.saver import JournalSaver
from harness_replay.integrations.langgraph.turn_saver import TurnSaver

_Graph = Pregel[Any, Any, Any, Any]


async def run(
    graph: _Graph,
    turn: hr.Turn,
    input: Mapping[str, Any] | None = None,
    *,
    config: RunnableConfig | None = None,
    context: Any = None,
    wait: bool = False,
    gate: seam.GateFunction | None = None,
    deadline: timedelta | None = None,
    stream: bool = True,
    stream_nodes: Collection[str] = (),
) -> dict[str, Any] | None:
    """Run a compiled graph in a turn, or go on from where the turn's graph stopped.

    Gives the graph's output. Each interrupt is a gate. While one is open this gives None, and the
    turn pauses when it is left; with `wait`, this waits for the answers instead. `gate` words the
    gates of `HumanInTheLoopMiddleware`, and `deadline` is how long each gate stays open.

    The turn's prompt is added to the graph's `messages`, and `input` holds any other state. The
    thread is the turn's session. A `checkpoint_id` in `config` starts from that checkpoint.
    `stream_nodes` names the hand-built nodes whose models' tokens go to live readers.

    If this is cancelled, the turn can be resumed from its last checkpoint.
    """
    seam.check_deadline(deadline)
    history = await seam.Conversation(turn).history(*NOTES)
    _check(graph, turn, config or {})
    own = graph.checkpointer
    async with TurnSaver.of(turn, own.serde if isinstance(own, JournalSaver) else None) as saver:
        running = _Run(graph, turn, saver, history, config or {})
        gates = Gates(running.recorder, saver.place.thread, _tools_of(graph), gate, deadline)
        options: dict[str, Any] = {"context": context, "stream_mode": "messages" if stream else []}
        options["callbacks"] = [Tokens(turn, stream_nodes)]
        tokens = current.set(running.recorder), inside_tool.set(None), current_gates.set(gates)
        try:
            if (state := await running.restore()) is None:
                await running.begin(input, options)
            elif not state.interrupts:
                if not await gates.are_answered(wait=wait):
                    return None
                await running.advance(None, options)
            while (state := await running.state()).interrupts:
                if (answers := await gates.answers(state.interrupts, wait=wait)) is None:
                    return None
                await running.advance(Command(resume=answers), options)
            return await running.finish(state.values)
        finally:
            current.reset(tokens[0])
            inside_tool.reset(tokens[1])
            current_gates.reset(tokens[2])


def _check(graph: _Graph, turn: hr.Turn, config: RunnableConfig) -> None:
    if not isinstance(graph, Pregel):
        raise TypeError(f"run needs a compiled graph, not {type(graph).__name__}; call compile()")
    saver = graph.checkpointer
    if isinstance(saver, BaseCheckpointSaver) and not isinstance(saver, JournalSaver):
        raise TypeError(
            f"run keeps checkpoints in the journal, so the graph's {type(saver).__name__} would be "
            "ignored; compile it with a JournalSaver or with no checkpointer"
        )
    if graph.interrupt_before_nodes or graph.interrupt_after_nodes:
        raise ValueError(
            "interrupt_before and interrupt_after ask no question, so they cannot be gates; "
            "call interrupt() in the node"
        )
    thread_id = str(config.get("configurable", {}).get("thread_id", turn.session_id))
    if thread_id != turn.session_id:
        raise ValueError(
            f"the thread is the turn's session {turn.session_id!r}, not {thread_id!r}; "
            "leave thread_id out"
        )


def _tools_of(graph: _Graph) -> dict[str, BaseTool]:
    nodes = [node.bound for node in graph.nodes.values() if isinstance(node.bound, ToolNode)]
    return {name: tool for node in nodes for name, tool in node.tools_by_name.items()}


class _Run:
    def __init__(
        self,
        graph: _Graph,
        turn: hr.Turn,
        saver: TurnSaver,
        history: seam.History,
        config: RunnableConfig,
    ) -> None:
        self._graph = graph.copy({"checkpointer": saver})
        self._turn, self._place, self._history = turn, saver.place, history
        names = {**config.get("configurable", {}), "thread_id": turn.session_id}
        self._chosen: str | None = names.pop("checkpoint_id", None)
        self._config: RunnableConfig = {**config, "configurable": names}
        self._is_whole = True
        first = history.first_attempt(turn.id)
        self._entries = self._own_entries(first)
        notes = [e.note for e in (*self._entries, *history.withdrawn) if self._is_own(e, first)]
        self.recorder = Recorder(turn, saver.serde, [n for n in notes if isinstance(n, Said)])
        self._prompt_id = f"{seam.start_id(first)}-0"
        begun = [note.after for note in notes if isinstance(note, Begun)]
        self._after = begun[-1] if begun else self._prompt_id
        saver.place.on_checkpoint = self._on_checkpoint

    def _own_entries(self, first: str) -> list[seam.HistoryEntry]:
        own, start_id = [], seam.start_id(first)
        for entry in reversed(self._history.entries):
            if self._is_own(entry, first):
                own.append(entry)
            if entry.event.event_id == start_id:
                break
        return own[::-1]

    def _is_own(self, entry: seam.HistoryEntry, first: str) -> bool:
        return self._history.first_attempt(entry.event.turn_id or "") == first

    async def state(self) -> Any:
        return await self._graph.aget_state(self._config)

    async def restore(self) -> Any:
        """The state in which the turn's graph stopped. None if it has not begun."""
        if (reached := start.progress(self._turn, self._history, self._place.thread)) is None:
            return None
        self._place.head, self._is_whole = reached
        state = await self.state()
        if state.metadata["source"] != "input":
            await self._show(state.values.get("messages"), is_root=True)
        return state

    async def begin(self, input: Mapping[str, Any] | None, options: dict[str, Any]) -> None:
        place = self._place
        if self._chosen is None:
            place.head, entries, gone = await start.start(self._turn, self._history, place.thread)
        elif place.thread.find("", self._chosen) is None:
            raise ValueError(
                f"session {self._turn.session_id!r} has no checkpoint {self._chosen!r}; "
                "take the id from the graph's aget_state_history"
            )
        else:
            place.head, entries, gone = self._chosen, self._entries, ()
        given = dict(input or {})
        if "messages" in self._graph.channels:
            messages = await start.messages_in(self._history, entries, self.recorder.serde)
            if "messages" in given:  # They take the place of the prompt.
                messages = [message for message in messages if message.id != self._prompt_id]
                messages += self._with_ids(given["messages"])
            await self._mark_the_beginning(messages)
            messages[:0] = map(RemoveMessage, gone)
            given |= {"messages": messages} if messages else {}
        if self._chosen is not None and not given:
            await self.advance(None, options, checkpoint_id=self._chosen)
        else:
            await self.advance(given, options)

    def _with_ids(self, given: Any) -> list[BaseMessage]:
        messages = convert_to_messages(given if isinstance(given, list) else [given])
        return [
            message.model_copy(update={"id": message.id or f"{self._prompt_id}-{place}"})
            for place, message in enumerate(messages)
        ]

    async def _mark_the_beginning(self, messages: list[BaseMessage]) -> None:
        before = messages or (await self.state()).values.get("messages") or [None]
        if (after := getattr(before[-1], "id", None)) != self._after:
            self._after = after
            await self._turn.publish(Begun(after=after).event())

    async def advance(self, given: Any, options: dict[str, Any], **names: str) -> None:
        self.recorder.rewind()
        more: RunnableConfig = {"callbacks": options["callbacks"], "configurable": names}
        # With "sync", a checkpoint is stored before its tasks run, so they keep their ids.
        parts: Any = self._graph.astream(
            given,
            merge_configs(self._config, more),
            context=options["context"],
            stream_mode=options["stream_mode"],
            subgraphs=True,
            durability="sync",
        )
        async with contextlib.aclosing(parts):
            async for _ in parts:
                pass

    async def finish(self, state: Any) -> dict[str, Any]:
        if (structured := state.get("structured_response")) is not None:
            self._turn.set_output(to_jsonable_python(structured))
        if self._is_whole and self._place.head is not None:
            silent = [each.id for each in self._added(state.get("messages")) if says_nothing(each)]
            note = Finished(checkpoint=self._place.head, unsendable=silent)
            await self._turn.publish(note.event())
        return {name: state[name] for name in state if name in self._graph.output_channels}

    async def _on_checkpoint(self, ns: str, checkpoint: Checkpoint, source: str | None) -> None:
        if source == "input":  # Its messages are still those of the turn before.
            return
        messages = checkpoint["channel_values"].get("messages")
        if messages is None and not ns and "messages" in self._graph.channels:
            messages = (await self.state()).values.get("messages")  # A `DeltaChannel`.
        await self._show(messages, is_root=not ns)

    async def _show(self, messages: object, *, is_root: bool) -> None:
        await self.recorder.show(self._added(messages), is_root=is_root)

    def _added(self, messages: object) -> list[Any]:
        """The messages after those that the run was given."""
        if not isinstance(messages, list):
            return []
        first = len(messages)
        while first and getattr(messages[first - 1], "id", "") != self._after:
            first -= 1
        return messages[first:]
