"""`Turn.once` and `Turn.repeatable` for a tool that a framework calls between two of its hooks."""

import contextlib
from typing import Any, NamedTuple

from harness_replay.errors import OutcomeUnknownError, ResultNotStoredError, ToolFailedError
from harness_replay.events.tool_calls import ToolCall, ToolState, explain
from harness_replay.events.turns import TurnMachine
from harness_replay.session import keys
from harness_replay.session.keyed import Finished
from harness_replay.session.tools import ToolWork
from harness_replay.session.turn import Turn, run_of

# It is stored in the result's record, and must not crowd the result out.
_SHOWN_CHARS = 10_000


class Outcome(NamedTuple):
    """What the journal knows of a tool call that is not to be run now.

    If `has_result` is true, `result` is the stored result. If it is false, the model should be
    sent `explanation`, which says what is known. `error` is the class and the text of the exception
    of a call that `ToolClaim.begin` found to have failed. It may hold secrets. `History.outcome`
    sets `remark` to the approver's edits and note, which the model should read after the result.
    """

    state: ToolState
    explanation: str
    has_result: bool = False
    result: Any = None
    error: str | None = None
    remark: str | None = None


def _without_result(state: ToolState) -> Outcome:
    return Outcome(state, explain(state))


class ToolClaim:
    """The right to run one tool call. `key` names the call within its turn and its retries.

    Await `begin` before the tool runs. If that gives None, run it, and then call `finish`, `fail`
    or `abandon` from any task. The first of those three counts, and later ones do nothing.

    A call is run at most once unless it is `repeatable`. `arguments` are recorded, and a known key
    with other arguments raises `IdempotencyCollisionError`. Turn `check_arguments` off if the key
    already tells calls apart, and validation may give other values each time. Set `delegates`
    if the tool only runs an agent whose model calls have keys that begin with this key and a
    slash: a re-run then enters it.
    """

    def __init__(
        self,
        turn: Turn,
        key: str,
        name: str,
        arguments: object = None,
        *,
        tool_call_id: str | None = None,
        repeatable: bool = False,
        check_arguments: bool = True,
        delegates: bool = False,
    ) -> None:
        run = run_of(turn)
        run.check_running()
        if isinstance(arguments, dict):
            stored = {"args": [], "kwargs": arguments}
        else:
            stored = {"args": [] if arguments is None else [arguments], "kwargs": {}}
        self._work = ToolWork(
            run,
            keys.checked_key(key),
            "repeatable" if repeatable else "at most once",
            name=name,
            arguments=stored,
            tool_call_id=tool_call_id,
        )
        self._work.checks_arguments = check_arguments
        self._work.delegates = delegates
        self._is_open = False

    async def begin(self) -> Outcome | None:
        """None once the start is stored and the tool may run; otherwise how it ended before.

        If this is cancelled, the start may have been stored, and the outcome is then unknown.
        """
        try:
            earlier: Finished[Any] | None = await self._work.begin()
        except OutcomeUnknownError:
            return _without_result("unknown")
        except ToolFailedError:
            error, told = self._work.earlier_error, self._work.told
            return Outcome("failed", told or explain("failed"), error=error)
        except ResultNotStoredError:
            return _without_result("done")
        if earlier is not None:
            return Outcome("done", explain("done"), has_result=True, result=earlier.result)
        self._is_open = True
        return None

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Put this around the tool's own code, for `current_turn` and `current_answer`."""
        return self._work.body()

    async def finish(self, result: object, *, shown: str | None = None) -> None:
        """Store the result. If it cannot be stored, the call is recorded as done without one.

        If `result` wraps the tool's value in a form of your own, give that value's text as `shown`.
        Traces and the viewer show its first 10,000 characters in place of `result`.

        If a repeatable tool has left a sub-agent paused, nothing is stored: the turn pauses here,
        which cancels its code. If this is cancelled otherwise, the result is stored all the same.
        """
        if self._close():
            is_long = shown is not None and len(shown) > _SHOWN_CHARS
            self._work.shown = f"{shown:.{_SHOWN_CHARS}}…" if is_long else shown
            with contextlib.suppress(ResultNotStoredError):
                await self._work.finish(result)

    async def fail(self, error: Exception, *, told: str | None = None) -> None:
        """Store the exception's class and text. If cancelled, they are stored all the same.

        `told` is what the framework gives the model in place of a result, if its run goes on.
        A later attempt gets it as the `explanation`.
        """
        if self._close():
            self._work.told = told
            await self._work.fail(error)

    def abandon(self, *, put_off: bool = False) -> None:
        """Record that the tool was cut off, so that its outcome is unknown. Never waits.

        With `put_off`, it stays under way: it has stopped only so that its turn can pause.
        """
        if self._close():
            self._work.is_put_off = put_off
            self._work.abandon()

    def _close(self) -> bool:
        was_open, self._is_open = self._is_open, False
        return was_open


def tool_call(turn: Turn, key: str) -> ToolCall | None:
    """The call of a running turn, or of its earlier attempts, whose start or gate has this key.

    Its `state` says what has become of it so far. None if the key is unused.
    """
    run = run_of(turn)
    run.check_running()
    return call_with_key(run.records.machine, turn.id, keys.checked_key(key))


def call_with_key(machine: TurnMachine, turn_id: str, key: str) -> ToolCall | None:
    if (node := machine.node(turn_id)) is None:
        return None
    found = machine.call_with_key(node, key)
    found = found or machine.gated_calls.get(keys.gate(node.keys_of or turn_id, key))
    return found.call if found else None
