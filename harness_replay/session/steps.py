"""A running turn's text: what it streams, and the steps that take the place of that."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from datetime import datetime

from msgspec import UNSET

from harness_replay import _tasks
from harness_replay._ids import new_id
from harness_replay.errors import HarnessError, IdempotencyCollisionError, InvalidEventError
from harness_replay.events import types as ev
from harness_replay.events.base import Event, now
from harness_replay.events.drafts import Draft
from harness_replay.events.messages import Block, Message, TextBlock, ThinkingBlock
from harness_replay.events.ordering import earlier_attempt
from harness_replay.session import keys
from harness_replay.session.controller import Controller
from harness_replay.session.starts import Place, stamped
from harness_replay.session.turn_records import TurnRecords

Content = str | Message | Iterable[Message] | None

_streaming_into: ContextVar["OpenStep | None"] = ContextVar("streaming_into", default=None)


class OpenStep:
    def __init__(self, *, model_call: bool = False) -> None:
        self.id = new_id()
        self.model_call = model_call
        self.drafts: dict[str, Draft] = {}
        self.first_token_at: datetime | None = None

    @property
    def messages(self) -> list[Message]:
        texts = {channel: draft.text for channel, draft in self.drafts.items() if draft.chars}
        blocks: list[Block] = [
            make(texts[channel])
            for channel, make in (("thinking", ThinkingBlock), ("text", TextBlock))
            if channel in texts
        ]
        return [Message("assistant", blocks)] if blocks else []

    @contextlib.contextmanager
    def receiving(self) -> Iterator[None]:
        """Deltas from this task and its children go here, even while other calls stream."""
        token = _streaming_into.set(self)
        try:
            yield
        finally:
            _streaming_into.reset(token)


class Steps:
    def __init__(self, control: Controller, records: TurnRecords, place: Place) -> None:
        self._control = control
        self._records = records
        self._place = place
        self._open = OpenStep()
        # Each model call streams into a step of its own. A failed one's stays until text follows.
        self._of_calls: list[OpenStep] = []
        self._of_failed_calls: list[OpenStep] = []
        # What the turn's code stored when it ran before: whole steps, and text that was cut off.
        self._earlier: list[ev.StepDone] = []
        self._cut_off: list[str] = []
        # Earlier text that no step had taken when the turn paused.
        self._left_at_pauses: list[ev.StepDone] = []
        self._recall()

    def delta(self, text: str, channel: ev.Channel) -> None:
        step = _streaming_into.get()
        if step is None or step not in self._of_calls:
            step = self._of_calls[-1] if self._of_calls else self._open
        loop_id, turn_id, _ = self._place
        if self._cut_off or self._of_failed_calls:
            self._withdraw_cut_off_text()
        self._control.emit(
            ev.TokenDelta(
                loop_id=loop_id, turn_id=turn_id, step_id=step.id, text=text, channel=channel
            )
        )
        step.drafts.setdefault(channel, Draft()).add(text)
        step.first_token_at = step.first_token_at or now()

    async def store(self, content: Content, key: str | None, events: Sequence[Event]) -> int:
        step, control = self._open, self._control
        done = self._done(step, step.messages if content is None else _as_messages(content), key)
        self._discard_failed_calls()
        if (seq := self._records.seq_of(done.event_id)) is not None:
            self._open = OpenStep()
            self._discard(step)
            return seq
        more = stamped(events, self._place.loop_id, self._place.turn_id)
        stored = control.commit([*self._superseded_by(done), done, *more])
        self._open = OpenStep()
        try:
            return await stored
        except IdempotencyCollisionError:  # Another task may have stored the key meanwhile.
            known = await control.journals.backend.find(control.session_id, [done.event_id])
            self._discard(step)
            if not known:
                raise
            return known[done.event_id]

    def begin_call(self) -> OpenStep:
        self._withdraw_cut_off_text()
        self._of_calls.append(OpenStep(model_call=True))
        return self._of_calls[-1]

    def reply(self, step: OpenStep, messages: list[Message], key: str) -> ev.StepDone:
        """The event that ends a call's step. Call `end_call` once it is queued."""
        return self._done(step, messages, key)

    def end_call(self, step: OpenStep, *, failed: bool) -> None:
        if step in self._of_calls:
            self._of_calls.remove(step)
            if failed and step.drafts:
                self._of_failed_calls.append(step)

    def leftovers(self, *, partial: bool) -> list[Event]:
        """Text that was streamed and never stored is kept as last steps."""
        open_steps = [(self._open, partial)]
        open_steps += ((step, True) for step in (*self._of_failed_calls, *self._of_calls))
        self._open, self._of_failed_calls, self._of_calls = OpenStep(), [], []
        events: list[Event] = []
        for step, cut_off in open_steps:
            done = self._done(step, step.messages, None, partial=cut_off)
            if done.messages and not self._is_repeat(done):
                with contextlib.suppress(InvalidEventError):  # Too large; the turn must still end.
                    events += [self._control.encoder.copy(done), *self._superseded_by(done)]
        return events

    def _done(
        self, step: OpenStep, messages: list[Message], key: str | None, *, partial: bool = False
    ) -> ev.StepDone:
        loop_id, turn_id, keys_of = self._place
        began = step.first_token_at
        return ev.StepDone(
            event_id=new_id() if key is None else keys.step(keys_of, key),
            loop_id=loop_id,
            turn_id=turn_id,
            step_id=step.id,
            messages=messages,
            key=key,
            partial=partial,
            streamed=UNSET if began is None else ev.Streamed(began, step.model_call),
        )

    def _recall(self) -> None:
        machine = self._records.machine
        node = machine.node(self._place.turn_id)
        while node is not None:
            last: ev.StepDone | None = None
            for event in node.turn.events:
                if isinstance(event, ev.StepDone):
                    last = event
                    if event.partial:
                        self._cut_off.append(event.event_id)
                    else:
                        self._earlier.append(event)
                elif isinstance(event, ev.TurnPaused) and last and not (last.key or last.partial):
                    self._left_at_pauses.append(last)
                    last = None
            node = earlier_attempt(machine, node)

    def _is_repeat(self, done: ev.StepDone) -> bool:
        text = _text_of(done)
        earlier = map(_text_of, self._earlier)
        return any(old.startswith(text) if done.partial else old == text for old in earlier)

    def _superseded_by(self, done: ev.StepDone) -> list[Event]:
        """Code that runs again from the top streams the text before a pause once more."""
        if not self._left_at_pauses or done.partial:
            return []
        text = _text_of(done)
        stale = [old for old in self._left_at_pauses if _is_text_within(old, text)]
        self._left_at_pauses = [old for old in self._left_at_pauses if old not in stale]
        return [self._retraction([old.event_id for old in stale])] if stale else []

    def _withdraw_cut_off_text(self) -> None:
        self._discard_failed_calls()
        if event_ids := self._cut_off:
            self._cut_off = []
            # Nobody waits: the writer keeps the order, and its failure shows in the next call.
            stored = self._control.commit([self._retraction(event_ids)])
            stored.add_done_callback(_tasks.ignore_outcome)

    def _retraction(self, event_ids: list[str]) -> Event:
        loop_id, turn_id, _ = self._place
        return ev.MessagesRetracted(loop_id=loop_id, turn_id=turn_id, event_ids=event_ids)

    def _discard_failed_calls(self) -> None:
        while self._of_failed_calls:
            self._discard(self._of_failed_calls.pop())

    def _discard(self, step: OpenStep) -> None:
        if step.drafts:
            loop_id, turn_id, _ = self._place
            with contextlib.suppress(HarnessError):  # The session has closed, and its drafts too.
                self._control.emit(
                    ev.DraftDiscarded(loop_id=loop_id, turn_id=turn_id, step_id=step.id)
                )


def _as_messages(content: str | Message | Iterable[Message]) -> list[Message]:
    if isinstance(content, str):
        return [Message.assistant(content)]
    return [content] if isinstance(content, Message) else list(content)


def _text_of(step: ev.StepDone) -> str:
    """Thinking and text, as they would have been streamed."""
    return "".join(
        block.text
        for message in step.messages
        if isinstance(message, Message) and message.role == "assistant"
        for block in message.blocks
        if isinstance(block, (TextBlock, ThinkingBlock))
    )


def _is_text_within(old: ev.StepDone, text: str) -> bool:
    blocks = [block for message in old.messages for block in message.blocks]
    only_text = all(isinstance(block, (TextBlock, ThinkingBlock)) for block in blocks)
    return only_text and bool(own := _text_of(old)) and text.startswith(own)
