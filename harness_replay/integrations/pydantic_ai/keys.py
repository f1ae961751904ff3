"""The keys of a run's tool calls."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar

from pydantic_ai import messages as ai

from harness_replay.integrations.pydantic_ai import messages
from harness_replay.integrations.pydantic_ai.notes import Calls
from harness_replay.seam import call_key

_running: ContextVar[tuple["CallKeys", str] | None] = ContextVar("running_tool", default=None)


class CallKeys:
    """A response's calls get their keys when it is stored, and keep them when it is resumed."""

    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        # The last response's keys, by the id and the name of the call.
        self._last: dict[tuple[str, str], str] = {}

    def assign(self, response: ai.ModelResponse, reply_key: str) -> Calls:
        calls = [(c.tool_call_id, self._new(c, "", reply_key)) for c in response.tool_calls]
        self.recall(response, calls)
        return calls

    def recall(self, response: ai.ModelResponse, calls: Calls) -> None:
        self._taken.update(key for _, key in calls)
        pairs = zip(response.tool_calls, calls, strict=False)
        self._last = {(id_, call.tool_name): key for call, (id_, key) in pairs}

    def find(self, call_id: str, name: str) -> str | None:
        """Pydantic AI refuses a response whose calls share an id."""
        return self._last.get((call_id, name))

    def of(self, call: ai.ToolCallPart) -> str:
        """A call that is in no response, as when one tool calls another, gets a new key."""
        running = _running.get()
        if running is not None and running[0] is self:
            return self._new(call, f"{running[1]}/", running[1])
        within = next(iter(self._last.values()), "run")
        return self.find(call.tool_call_id, call.tool_name) or self._new(call, f"{within}+", within)

    @contextlib.contextmanager
    def running(self, key: str) -> Iterator[None]:
        token = _running.set((self, key))
        try:
            yield
        finally:
            _running.reset(token)

    def _new(self, call: ai.ToolCallPart, prefix: str, within: str) -> str:
        if call.ui_visibility == "private":  # Keys are public, so this one says nothing of it.
            keys = (f"private-{within}-{count}" for count in itertools.count(1))
            key = next(key for key in keys if key not in self._taken)
        else:
            taken = self._taken
            if prefix:
                taken = {key.removeprefix(prefix) for key in taken if key.startswith(prefix)}
            key = prefix + call_key(call.tool_name, messages.arguments_of(call), taken)
        self._taken.add(key)
        return key
