"""Running a graph as a turn."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from datetime import timedelta
from typing import Any
from weakref import WeakSet

from langchain_core.messages import convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph.channels import BaseChannel, DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple
from langgraph.errors import is_invalid_resume
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command
from pydantic_core import to_jsonable_python

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations.langgraph import start, state
from harness_replay.integrations.langgraph.interrupts import Gates, current_gates
from harness_replay.integrations.langgraph.messages import says_nothing
from harness_replay.integrations.langgraph.notes import NOTES, Finished, Said
from harness_replay.integrations.langgraph.recorder import (
    Branches,
    Recorder,
    Tokens,
    current,
    inside_tool,
    streaming,
)
from harness_replay.integrations.langgraph.saver import JournalSaver
from harness_replay.integrations.langgraph.turn_saver import TurnSaver

_Graph = Pregel[Any, Any, Any, Any]
_RESPONSE = "structured_response"
# The turns whose run is under way or has finished.
_taken: WeakSet[hr.Turn] = WeakSet()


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
) -> Any:
    """Run a compiled graph in a turn, or go on from where the turn's graph stopped.

    Gives the graph's output. Each interrupt is a gate. While one is open this gives None, and the
    turn pauses when it is left; with `wait`, this waits for the answers instead. `gate` words the
    gates of `HumanInTheLoopMiddleware`, and `deadline` is how long each gate stays open.

    The turn's prompt is added to the graph's `messages`, and `input` holds any other state. The
    thread is the turn's session. A `checkpoint_id` in `config` starts from that checkpoint.
    `stream_nodes` names the hand-built nodes whose models' tokens go to live readers.

    A turn holds one run: a call while it is under way, or after it has finished, raises
    `TurnStateError`. If this is cancelled, the turn can be resumed from its last checkpoint.
    """
    seam.check_deadline(deadline)
    _check(graph, turn, input, config or {})
    if turn in _taken:
        raise hr.TurnStateError(
            "a turn holds one run, which is what a resumed turn goes on with; make the graphs "
            "nodes of one graph, or run this one in turn.subagent()",
            session_id=turn.session_id,
        )
    _taken.add(turn)
    running = None
    try:
        history = await seam.Conversation(turn).history(*NOTES)
        own = graph.checkpointer
        serde = own.serde if isinstance(own, JournalSaver) else None
        async with TurnSaver.of(turn, serde) as saver:
            running = _Run(graph, turn, saver, history, config or {})
            gates = Gates(running.recorder, saver.place.thread, _tools_of(graph), gate, deadline)
            options: dict[str, Any] = {"context": context}
            options["stream_mode"] = "messages" if stream else []
            options["callbacks"] = [Tokens(turn, stream_nodes), Branches(running.recorder)]
            with _as_current(running.recorder, gates):
                return await running.as_far_as_it_goes(input, options, gates, wait=wait)
    finally:
        if running is None or not running.has_finished:
            _taken.discard(turn)


@contextlib.contextmanager
def _as_current(recorder: Recorder, gates: Gates) -> Iterator[None]:
    """A run that a node of another graph starts, as for a sub-agent, is no subgraph of that."""
    settings: list[tuple[ContextVar[Any], object]] = [
        (current, recorder),
        (current_gates, gates),
        (inside_tool, None),
        (streaming, None),
    ]
    if "checkpoint_ns" in (var_child_runnable_config.get() or {}).get("configurable", {}):
        settings.append((var_child_runnable_config, None))
    with contextlib.ExitStack() as stack:
        for variable, value in settings:
            stack.callback(variable.reset, variable.set(value))
        yield


def _check(graph: _Graph, turn: hr.Turn, input: object, config: RunnableConfig) -> None:
    if not isinstance(turn, hr.Turn):
        raise TypeError(
            f"run needs a turn, not {type(turn).__name__}; "
            "get one with `async with session.turn(prompt) as turn`"
        )
    if not isinstance(input, Mapping | None):
        raise TypeError(
            f"input is a dict of the graph's state, not {type(input).__name__}; give a prompt to "
            "session.turn, and an interrupt's answer to session.answer"
        )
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
        self._is_whole, self.has_finished = True, False
        first = history.first_attempt(turn.id)
        self._entries = self._own_entries(first)
        withdrawn = [entry for entry in history.withdrawn if self._is_own(entry, first)]
        notes = [e.note for e in sorted((*self._entries, *withdrawn), key=lambda e: e.seq)]
        self.recorder = Recorder(turn, saver.serde, [n for n in notes if isinstance(n, Said)])
        self._prompt_id = f"{seam.start_id(first)}-0"
        self._finished_at = {note.checkpoint for note in notes if isinstance(note, Finished)}
        # Of the first state that held the turn's input: its messages' ids, and the version of its
        # structured response.
        self._given: frozenset[str] | None = None
        self._old_version: object = None
        self._saver = saver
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

    async def as_far_as_it_goes(
        self, input: Mapping[str, Any] | None, options: dict[str, Any], gates: Gates, *, wait: bool
    ) -> Any:
        if (stopped := await self.restore()) is None:
            await self.begin(input, options)
        elif not stopped.interrupts:
            if not await gates.are_answered(wait=wait):
                return None
            await self.advance(None, options)
        while (stopped := await self.state()).interrupts:
            if (answers := await gates.answers(stopped.interrupts, wait=wait)) is None:
                return None
            try:
                await self.advance(Command(resume=answers), options)
            except Exception as error:
                if not is_invalid_resume(error):
                    raise
                if not await gates.ask_again((await self.state()).interrupts, error):
                    raise
        return await self.finish(stopped.values)

    async def restore(self) -> Any:
        """The state in which the turn's graph stopped. None if it has not begun."""
        if (reached := start.progress(self._turn, self._history, self._place.thread)) is None:
            return None
        for checkpoint_id in reached.own:
            if self._given is None:
                await self._go_to(checkpoint_id)
        await self._go_to(reached.checkpoint)
        self._is_whole = reached.is_whole
        return await self.state()

    async def _go_to(self, checkpoint_id: str) -> None:
        self._place.head = checkpoint_id
        found = await self._head()
        await self._on_checkpoint("", found.checkpoint, found.metadata.get("source"))

    async def _head(self) -> CheckpointTuple:
        found = await self._saver.aget_tuple(self._config)
        assert found is not None
        return found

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
        if isinstance(channel := self._graph.channels.get("messages"), BaseChannel):
            messages = await start.messages_in(self._history, entries, self.recorder.serde)
            if "messages" in given:  # They take the place of the prompt.
                messages = [message for message in messages if message.id != self._prompt_id]
                own = given["messages"]
                messages += convert_to_messages(own if isinstance(own, list) else [own])
            if not (messages or gone):
                given.pop("messages", None)
            elif state.appends(channel, messages, gone):
                given["messages"] = messages
            else:
                old = state.messages_of((await self.state()).values)
                given["messages"] = state.replacing(channel, old, messages, gone)
        if self._chosen is not None and not given:
            await self.advance(None, options, checkpoint_id=self._chosen)
        else:
            await self.advance(given, options)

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

    async def finish(self, values: Any) -> Any:
        response = values.get(_RESPONSE) if isinstance(values, Mapping) else None
        # The state keeps an earlier turn's response if this one ends without its own.
        if response is not None and _version((await self._head()).checkpoint) != self._old_version:
            self._turn.set_output(to_jsonable_python(response))
        if self._is_whole and (head := self._place.head) and head not in self._finished_at:
            added = state.added(state.messages_of(values), self._given or ())
            silent = [str(message.id) for message in added if says_nothing(message)]
            await self._turn.publish(Finished(checkpoint=head, unsendable=silent).event())
        self.has_finished = True
        if isinstance(names := self._graph.output_channels, str):
            return values
        return {name: values[name] for name in values if name in names}

    async def _on_checkpoint(self, ns: str, checkpoint: Checkpoint, source: str | None) -> None:
        if source == "input":  # Its messages are still those of the turn before.
            return
        values = checkpoint["channel_values"]
        if not ns and isinstance(self._graph.channels.get("messages"), DeltaChannel):
            values = (await self.state()).values
        messages = state.messages_of(values)
        if self._given is None:
            self._given = frozenset(state.ids_of(messages))
            self._old_version = _version(checkpoint)
        else:
            await self.recorder.show(state.added(messages, self._given), is_root=not ns)


def _version(checkpoint: Checkpoint) -> object:
    return checkpoint["channel_versions"].get(_RESPONSE)
