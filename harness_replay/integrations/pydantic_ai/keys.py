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
        self._last: list[tuple[ai.ToolCallPart, str]] = []

    def assign(self, response: ai.ModelResponse, reply_key: str) -> Calls:
        calls = [(c.tool_call_id, self._new(c, "", reply_key)) for c in response.tool_calls]
        self.recall(response, calls)
        return calls

    def recall(self, response: ai.ModelResponse, calls: Calls) -> None:
        self._taken.update(key for _, key in calls)
        pairs = zip(response.tool_calls, calls, strict=False)
        self._last = [(call, key) for call, (id_, key) in pairs if call.tool_call_id == id_]

    def find(self, call_id: str, name: str | None = None) -> list[tuple[ai.ToolCallPart, str]]:
        """The last response's calls with this id."""
        return [
            (call, key)
            for call, key in self._last
            if call.tool_call_id == call_id and name in (None, call.tool_name)
        ]

    def of(self, call: ai.ToolCallPart) -> str:
        """A call that is in no response, as when one tool calls another, gets a new key."""
        running = _running.get()
        if running is not None and running[0] is self:
            return self._new(call, f"{running[1]}/", running[1])
        # Ids may repeat, and the arguments are no longer the model's once they have been edited.
        found = self.find(call.tool_call_id, call.tool_name)
        found.sort(key=lambda pair: (pair[0] is not call, pair[0].args != call.args))
        if found:
            return found[0][1]
        within = self._last[0][1] if self._last else "run"
        return self._new(call, f"{within}+", within)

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
