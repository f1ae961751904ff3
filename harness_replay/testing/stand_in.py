"""Takes the place of models, tools and people for one recorded turn, and notes what differs."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NoReturn

import anyio
import msgspec

from harness_replay.errors import InvalidEventError
from harness_replay.events import types as ev
from harness_replay.events.history import copied
from harness_replay.events.messages import Message
from harness_replay.events.model_calls import ModelReply
from harness_replay.events.request_diff import encode
from harness_replay.journal.model_calls import RequestReader
from harness_replay.session import keys
from harness_replay.session.keyed import Finished, KeyedWork
from harness_replay.session.models import ModelWork
from harness_replay.session.raised import describe, recreated
from harness_replay.session.requests import request_json
from harness_replay.session.tools import ToolWork
from harness_replay.testing.differences import Comparer, Difference
from harness_replay.testing.pacing import Pacing, ran_side_by_side
from harness_replay.testing.recorded import (
    Attempt,
    ModelAttempt,
    Question,
    RecordedTurn,
    ToolAttempt,
    has_request,
)

_QUESTION_FIELDS = ("title", "body", "actions", "arguments", "editable", "remember_as")


class TurnStandIn:
    def __init__(
        self,
        turn: RecordedTurn,
        requests: RequestReader,
        comparer: Comparer,
        run_tools: Collection[str],
        stop: Callable[[], object],
    ) -> None:
        self._turn = turn
        self._requests = requests
        self._comparer = comparer
        self._run_tools = run_tools
        self._stop = stop
        self._unused: dict[str, deque[Attempt]] = {}
        for attempt in turn.attempts:
            self._unused.setdefault(attempt.id, deque()).append(attempt)
        optional = set(_inside_tools(turn, run_tools))
        self._awaited = dict.fromkeys(a for a in turn.attempts if a not in optional)
        self._pacing = Pacing(turn, self._awaited)
        self._real: dict[KeyedWork[Any], ToolAttempt] = {}
        self._entered: dict[KeyedWork[Any], ToolAttempt] = {}
        self._questions: dict[str, Question] = {}
        self._answered = [a for a in self._awaited if isinstance(a, Question) and a.answer]
        # The tools that began before an answer which they had waited for.
        self._overtaken: dict[Question, ToolAttempt] = {}
        self.used: list[Attempt] = []
        self.differences: list[Difference] = []
        # By the seq of their notes, the requests that differ.
        self.new_requests: dict[int, bytes] = {}
        # The code was cancelled, since the recording has nothing to give it.
        self.has_stopped = False
        # What went wrong in here, which the code under test must not be able to catch.
        self.fault: Exception | None = None

    async def begin(self, work: KeyedWork[Any]) -> Finished[Any] | None:
        if isinstance(work, ModelWork):
            what = _named("model call", work.key)
            return await self._answer_model(work, await self._take(work.record_id, what))
        assert isinstance(work, ToolWork)
        what = _named(f"call of {work.started.name}", work.key)
        attempt = await self._take(work.record_id, what)
        if not self._enters(work):
            return await self._answer_tool(work, attempt)
        assert isinstance(attempt, ToolAttempt)
        await self._compare_call(work, attempt)
        self._entered[work] = attempt
        return None

    def _enters(self, work: ToolWork) -> bool:
        """Whether the tool only runs an agent, whose model calls the recording holds."""
        calls = (attempt for attempt in self._turn.attempts if isinstance(attempt, ModelAttempt))
        return work.delegates and any(call.note.key.startswith(f"{work.key}/") for call in calls)

    async def finishing(self, work: KeyedWork[Any], result: Any) -> Any:
        self._leave(work, for_good=True)
        if work not in self._real:
            return result
        try:
            outcome = {"result": msgspec.json.decode(work.run.control.encoder.result(result))}
        except InvalidEventError as refusal:
            outcome = {"error": describe(refusal)}
        recorded = await self._judge_real_tool(work, outcome)
        # With the recorded result, one change is not reported again in each later request.
        return recorded.get("result", result)

    async def failing(self, work: KeyedWork[Any], error: Exception) -> None:
        self._leave(work, for_good=True)
        if work in self._real:
            await self._judge_real_tool(work, {"error": describe(error)})

    def abandoning(self, work: KeyedWork[Any]) -> None:
        self._leave(work, for_good=False)
        if self._real.pop(work, None) is not None:
            self._pacing.real_tools -= 1

    def _leave(self, work: KeyedWork[Any], *, for_good: bool) -> None:
        if (attempt := self._entered.pop(work, None)) is None:
            return
        # The tool is entered again after each pause or crash, and a re-run has only the pauses.
        unused = self._unused[work.record_id]
        if for_good:
            for start in (attempt, *self._unused.pop(work.record_id)):
                self._awaited.pop(start, None)
                self._pacing.end(start)
        elif not unused:
            unused.append(attempt)

    async def open_gate(
        self,
        key_id: str,
        gate: ev.Gate,
        store: Callable[[ev.GateResolved | None], Awaitable[ev.Gate]],
    ) -> ev.Gate:
        question = await self._take(key_id, _named("question", gate.key))
        assert isinstance(question, Question)
        self._questions[gate.id] = question
        await self._compare(question.seq, "question", _asked(question.gate), _asked(gate))
        ids = {"gate_id": gate.id, "event_id": keys.gate_resolved(gate.id)}
        opened = await store(question.answer and msgspec.structs.replace(question.answer, **ids))
        self._pacing.end(question)
        return opened

    def paused_at(self, gate: ev.Gate) -> bool:
        question = self._questions.get(gate.id)
        return question is not None and question.caused_pause

    async def wait_for_answer(self, gate: ev.Gate) -> None:
        if (question := self._questions.pop(gate.id, None)) is not None:
            if question.answer is None:
                await self._wait_to_be_cut_off(question)
            await self._pacing.wait_for_turn_of(question)
            self._pacing.end(question)

    def judge_ending(self, error: Exception | None, output: Any) -> list[Difference]:
        """Once the code has left the turn, with this exception or this output."""
        turn, found = self._turn, [*self.differences, *self._out_of_order()]
        if self.has_stopped:
            return found
        expected = "failed: " + turn.error if turn.error is not None else "done"
        got = "done" if error is None else "failed: " + describe(error)
        # The text of an exception often holds an address or an id.
        same_end = expected.split(": ")[:2] == got.split(": ")[:2]
        if error is not None and not same_end:
            seq = next((attempt.seq for attempt in self._awaited), turn.last_seq)
            was = "cut short" if turn.was_cut_short else expected
            return [*found, *self._comparer.differences(seq, "ending", was, got)]
        found = [*found, *self._missing()]
        if not (same_end or turn.was_cut_short):
            found += self._comparer.differences(turn.last_seq, "ending", expected, got)
        elif isinstance(turn.ending, ev.TurnDone):
            found += self._comparer.differences(turn.last_seq, "output", turn.ending.output, output)
        return found

    def _out_of_order(self) -> Iterator[Difference]:
        for question, tool in self._overtaken.items():
            if question not in self._awaited:  # Otherwise it is missing altogether.
                asked, called = f"answer to the {_name_of(question)}", _name_of(tool)
                pair = f"{asked}, then {called}", f"{called}, then {asked}"
                yield from self._comparer.differences(tool.seq, "order", *pair)

    def _missing(self) -> Iterator[Difference]:
        for attempt in self._awaited:
            if attempt.has_outcome or isinstance(self._turn.ending, ev.TurnDone):
                what = _name_of(attempt)
                yield Difference(
                    seq=attempt.seq, path="call", expected=what, got=None, kind="missing"
                )

    async def _take(self, record_id: str, what: str) -> Attempt:
        self._pacing.note_progress()
        if self.has_stopped:
            await self._halt()
        if not (unused := self._unused.get(record_id)):
            await self._refuse(what)
        attempt = unused.popleft()
        self._awaited.pop(attempt, None)
        self.used.append(attempt)
        return attempt

    async def _refuse(self, what: str) -> NoReturn:
        """The recording has no such call."""
        turn = self._turn
        if turn.is_history_only:
            self.differences.clear()
            await self._halt()
        # A call that a crash or another call's failure cut off need not have left a trace.
        if turn.was_cut_short:
            await self._pacing.wait_for_the_rest()
        elif turn.error is not None:
            await self._pacing.wait_until_idle()
        if self.has_stopped:
            await self._halt()
        if (instead := next(self._missing(), None)) is not None:
            self.differences.append(replace(instead, got=what, kind="changed"))
        elif not turn.was_cut_short:
            self.differences.append(
                Difference(seq=turn.last_seq, path="call", expected=None, got=what, kind="extra")
            )
        await self._halt()

    async def _halt(self) -> NoReturn:
        """Cancel the turn's code. No `except Exception` of its own can keep it going."""
        if not self.has_stopped:
            self.has_stopped = True
            self._stop()
        await self._pacing.wait_until_idle()
        raise asyncio.CancelledError  # In a task that the turn's own does not cancel.

    async def _wait_to_be_cut_off(self, attempt: Attempt) -> NoReturn:
        """The recorded call never ended: the code cancelled it, or the turn was stopped."""
        turn = self._turn
        if turn.was_cut_short and not turn.went_on_after(attempt):
            await self._pacing.wait_for_the_rest()
            if not self.has_stopped:
                self.differences += self._missing()
            await self._halt()
        if anyio.current_effective_deadline() < math.inf:
            await anyio.sleep_forever()
        await self._pacing.wait_until_idle()
        raise TimeoutError  # As the code's own timeout would, without the wait.

    async def _compare(self, seq: int, path: str, expected: Any, got: Any) -> bool:
        try:
            found = list(self._comparer.differences(seq, path, expected, got))
        except Exception as error:  # From the user's `normalize`.
            await self._give_up(error)
        self.differences += found
        return not found

    async def _give_up(self, error: Exception) -> NoReturn:
        self.fault = self.fault or error
        await self._halt()

    async def _answer_model(self, work: ModelWork, attempt: Attempt) -> Finished[Any]:
        assert isinstance(attempt, ModelAttempt)
        if has_request(attempt):
            control = work.run.control
            sent = request_json(control.journals, control.session_id, work.request)
            await self._compare_request(attempt, sent)
        note = attempt.note
        if note.cut_off:
            await self._wait_to_be_cut_off(attempt)
        await self._pacing.wait_for_turn_of(attempt)
        try:
            if attempt.reply is None:
                raise await _fail(work, note.error or "", note.raised)
            messages = attempt.reply.messages or [Message("assistant", [])]
            work.exact, work.events = attempt.exact, attempt.events
            reply = ModelReply(copied(messages[0]), note.model, note.usage)
            return Finished(await work.finish(reply))
        finally:
            self._pacing.end(attempt)

    async def _compare_request(self, attempt: ModelAttempt, got: bytes) -> None:
        try:
            expected = encode((await self._requests.request(attempt.noted_at)).value)
        except Exception as error:
            await self._give_up(error)
        if expected != got:
            pair = msgspec.json.decode(expected), msgspec.json.decode(got)
            if not await self._compare(attempt.seq, "request", *pair):
                self.new_requests[attempt.noted_at.seq] = got

    async def _compare_call(self, work: ToolWork, attempt: ToolAttempt) -> None:
        await self._compare(attempt.seq, "tool", attempt.started.name, work.started.name)
        pair = _flat(attempt.arguments), _flat(work.arguments)
        await self._compare(attempt.seq, "arguments", *pair)
        known = set(islice(work.run.answers, work.answers_before))
        for question in self._answered:
            if question.gate.key not in known and self._held_back(question, work, attempt):
                self._overtaken.setdefault(question, attempt)

    def _held_back(self, question: Question, work: ToolWork, tool: ToolAttempt) -> bool:
        """Whether the recorded call waited for the answer."""
        if question.turn_id != tool.turn_id or (question.end_seq or 0) > tool.first_seq:
            return False
        if question.gate.tool_call_id and tool.started.tool_call_id:
            return question.gate.tool_call_id == tool.started.tool_call_id
        # Nothing says which tool it was for, so it may be any side effect that came after it.
        return work.policy == "at most once" and not ran_side_by_side(self._turn)

    async def _answer_tool(self, work: ToolWork, attempt: Attempt) -> Finished[Any] | None:
        assert isinstance(attempt, ToolAttempt)
        name, outcome = work.started.name, attempt.outcome
        await self._compare_call(work, attempt)
        # Then the code learnt of its end from the journal, and so it must now.
        is_hearsay = work.policy == "at most once" and self._turn.was_resumed_right_after(attempt)
        if outcome is None:
            if is_hearsay:
                raise work.unknown_error()
            await self._wait_to_be_cut_off(attempt)
        if name in self._run_tools:
            self._real[work] = attempt
            self._pacing.real_tools += 1
            return None
        await self._pacing.wait_for_turn_of(attempt)
        try:
            if outcome.get("unstored"):
                raise await work.store_without_result(str(outcome.get("error")))
            if (description := outcome.get("error")) is not None:
                work.told = outcome.get("result")
                error = await _fail(work, str(description), outcome.get("raised"))
                raise work.failed_error(description) if is_hearsay or work.told else error
            return Finished(await work.finish(outcome.get("result")))
        finally:
            self._pacing.end(attempt)

    async def _judge_real_tool(self, work: KeyedWork[Any], got: dict[str, Any]) -> dict[str, Any]:
        """Gives the recorded outcome."""
        attempt = self._real[work]
        self.abandoning(work)
        outcome = attempt.outcome or {}
        name = "result" if outcome.get("error") is None else "error"
        recorded = {name: outcome.get(name)}
        if name in got:
            await self._compare(attempt.seq, name, recorded[name], got[name])
        else:
            texts = (f"{kind}: {value}" for kind, value in (*recorded.items(), *got.items()))
            await self._compare(attempt.seq, "outcome", *texts)
        await self._pacing.wait_for_turn_of(attempt)
        self._pacing.end(attempt)
        return recorded


async def _fail(work: KeyedWork[Any], description: str, details: Any) -> Exception:
    error = recreated(description, details)
    await work.fail(error)
    return error


def _inside_tools(turn: RecordedTurn, run_tools: Collection[str]) -> Iterator[Attempt]:
    """The work that was begun by the code of tools which do not run now."""
    tools = [attempt for attempt in turn.attempts if isinstance(attempt, ToolAttempt)]
    inner: set[str] = set()

    def is_inner(attempt: Attempt) -> bool:
        return attempt.id in inner or not inner.isdisjoint(turn.ancestry(attempt.turn_id))

    for tool in sorted(tools, key=lambda tool: tool.first_seq):
        if tool.outcome and (tool.started.name not in run_tools or is_inner(tool)):
            inner.update(tool.outcome.get("inner", ()))
    # Only an outcome says what a tool began, so for one without, it is anything at that time.
    spans = {t: range(t.first_seq, t.end_seq or turn.last_seq + 1) for t in tools if not t.outcome}
    for attempt in turn.attempts:
        if is_inner(attempt) or any(attempt.seq in spans[t] for t in spans if t is not attempt):
            yield attempt


def _flat(arguments: Any) -> Any:
    """Positional arguments by their number, and the others by their name."""
    if isinstance(arguments, dict) and arguments.keys() == {"args", "kwargs"}:
        return dict(enumerate(arguments["args"])) | arguments["kwargs"]
    return arguments


def _asked(gate: ev.Gate) -> Any:
    return msgspec.json.decode(encode({name: getattr(gate, name) for name in _QUESTION_FIELDS}))


def _named(kind: str, key: str) -> str:
    return f"{kind} with key {key}"


def _name_of(attempt: Attempt) -> str:
    if isinstance(attempt, ModelAttempt):
        return _named("model call", attempt.note.key)
    if isinstance(attempt, ToolAttempt):
        return _named(f"call of {attempt.started.name}", attempt.started.key)
    assert isinstance(attempt, Question)
    return _named("question", attempt.gate.key)
