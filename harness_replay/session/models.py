"""A model call as keyed work: its reply is the step with its key, and a note records the call."""

import copy
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec

from harness_replay.errors import IdempotencyCollisionError
from harness_replay.events import types as ev
from harness_replay.events.base import Event, now
from harness_replay.events.messages import Message
from harness_replay.events.model_calls import MODEL_CALL_TOPIC, ModelCallNote, ModelReply
from harness_replay.session import keys
from harness_replay.session.keyed import Finished, KeyedWork
from harness_replay.session.raised import describe, details_of
from harness_replay.session.requests import StoredRequest, request_json
from harness_replay.session.run import TurnRun
from harness_replay.session.starts import stamped
from harness_replay.session.steps import OpenStep

_NO_REPLY = Message("assistant", [])


class ModelWork(KeyedWork[Message]):
    def __init__(self, run: TurnRun, key: str, request: object) -> None:
        self._step_event_id = keys.step(run.place.keys_of, key)
        super().__init__(run, key, self._step_event_id, "repeatable")
        self.request = request
        # An integration may set these before `finish`. They are stored in the reply's batch.
        self.exact: ev.InternalNote | None = None
        self.events: list[Event] = []
        # From the start of the call until its note is queued.
        self._step: OpenStep | None = None
        self._started_at = now()
        self._stored = StoredRequest()
        self._as_sent = b"null"

    async def _earlier(self) -> Finished[Message] | None:
        if (step := await self.run.records.find(self._step_event_id, ev.StepDone)) is None:
            return None
        if [message.role for message in step.messages] not in ([], ["assistant"]):
            raise IdempotencyCollisionError(
                f"the key {self.key!r} belongs to a step that is no model's reply; "
                "give this call a new key",
                session_id=self.run.control.session_id,
            )
        reply = step.messages[0] if step.messages else _NO_REPLY
        return Finished(copy.deepcopy(reply))

    async def _store_start(self) -> None:
        """Nothing is stored: a call that leaves no trace is simply made again."""
        control = self.run.control
        if self.request is not None and control.journals.record_requests:
            self._stored = await control.recall.stored_request(self.request, self.run.place.loop_id)
            if self.run.root.observation is not None:
                self._as_sent = request_json(control.journals, control.session_id, self.request)
            self.run.check_running()
        self._step, self._started_at = self.run.steps.begin_call(), now()

    def receiving(self) -> AbstractContextManager[None]:
        """Within it, the turn's deltas are this call's."""
        return nullcontext() if self._step is None else self._step.receiving()

    def withdraw_text(self) -> None:
        if (step := self._step) is not None:
            self.run.steps.end_call(step, failed=True)
            self._step = self.run.steps.begin_call()

    async def _call(self, call: Callable[[], Any]) -> ModelReply:
        with self.receiving():
            return self.checked(await super()._call(call))

    def checked(self, reply: object) -> ModelReply:
        if isinstance(reply, Message):
            reply = ModelReply(reply)
        if not (isinstance(reply, ModelReply) and isinstance(reply.message, Message)):
            raise TypeError(
                f"a model call must return a Message or a ModelReply, not {type(reply).__name__}"
            )
        if reply.message.role != "assistant":
            raise ValueError(f"a reply has the role 'assistant', not {reply.message.role!r}")
        return self.run.control.encoder.typed(reply)

    async def _store_result(self, result: ModelReply) -> Message:
        run, step = self.run, self._step
        assert step is not None

        async def decide() -> None:
            run.check_not_stopped()
            note = self._note(step, result.model, usage=result.usage)
            shown = [] if result.message == _NO_REPLY else [result.message]
            reply = run.steps.reply(step, shown, self.key)
            stored = run.control.commit([reply, note, *self._more()])
            self._end(failed=False)
            await stored

        await run.control.in_order(decide)
        return result.message

    async def _store_failure(self, error: Exception) -> None:
        if (step := self._end(failed=True)) is not None:
            note = self._note(step, error=describe(error), raised=details_of(error))
            await self.run.control.commit([note])

    async def _store_abandonment(self) -> None:
        if (step := self._end(failed=True)) is not None:
            note = self._note(step, error="The call was cut off.", cut_off=True)
            await self.run.control.commit([note])

    def _more(self) -> list[Event]:
        loop_id, turn_id, keys_of = self.run.place
        if self.exact is None:
            return stamped(self.events, loop_id, turn_id)
        exact = ev.InternalNote(
            event_id=keys.exact_reply(keys_of, self.key),
            topic=self.exact.topic,
            data=self.exact.data,
        )
        return stamped([exact, *self.events], loop_id, turn_id)

    def _end(self, *, failed: bool) -> OpenStep | None:
        step, self._step = self._step, None
        if step is not None:
            self.run.steps.end_call(step, failed=failed)
        return step

    def _note(self, step: OpenStep, model: str | None = None, **outcome: Any) -> ev.InternalNote:
        loop_id, turn_id, _ = self.run.place
        call = ModelCallNote(
            key=self.key,
            started_at=self._started_at,
            first_token_at=step.first_token_at,
            model=model or _model_named_in(self.request),
            request=self._stored.request,
            base=self._stored.base,
        )
        note = ev.InternalNote(
            loop_id=loop_id,
            turn_id=turn_id,
            topic=MODEL_CALL_TOPIC,
            data=msgspec.structs.replace(call, **outcome),
        )
        if (observation := self.run.root.observation) is not None:
            observation.requests[note.event_id] = self._as_sent
        return note


def _model_named_in(request: object) -> str | None:
    """A failed call has no reply to name its model, and must still count against that model."""
    name = request.get("model") if isinstance(request, Mapping) else None
    return name if isinstance(name, str) else None
