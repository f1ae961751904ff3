"""`Turn.model` for a model that a framework calls between two of its hooks."""

from collections.abc import Iterable
from typing import NamedTuple

from harness_replay.errors import IdempotencyCollisionError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.events.model_calls import ModelReply, Usage
from harness_replay.seam.notes import Note, NoteReader
from harness_replay.session import keys
from harness_replay.session.models import ModelWork
from harness_replay.session.turn import Turn, run_of


class StoredReply(NamedTuple):
    """A reply that a key had already: the message that people see, and its exact form."""

    message: Message
    exact: Note | None


class ModelClaim:
    """The right to make one model call. `key` names the call within its turn and its retries.

    Await `begin` before the call. If that gives None, make it, and then call `finish`, `fail` or
    `abandon` from any task. The first of those three counts, and later ones do nothing.

    `request` is what the model is given, as a value that can be stored; None records no request.
    `exact` is the class of the note that holds the reply in the framework's own form.
    """

    def __init__(
        self, turn: Turn, key: str, request: object, *, exact: type[Note] | None = None
    ) -> None:
        self._turn = turn
        self._run = run = run_of(turn)
        run.check_running()
        self._work = ModelWork(run, keys.checked_key(key), request)
        self._reader = NoteReader([exact] if exact else [])
        self._is_open = False

    @property
    def step_id(self) -> str:
        """The id of the event that shows the reply, for a note's `shown_by` or a retraction."""
        return keys.step(self._run.place.keys_of, self._work.key)

    @property
    def has_reply(self) -> bool:
        """Whether the key has a stored reply, so that `begin` would give it."""
        return self._run.records.seq_of(self.step_id) is not None

    async def begin(self) -> StoredReply | None:
        """The key's stored reply, or None if the call is to be made. Cancelling stores no reply.

        Text that an earlier attempt streamed leaves readers' screens.
        """
        if (earlier := await self._work.begin()) is None:
            self._is_open = True
            return None
        if not self._reader.prefixes:
            return StoredReply(earlier.result, None)
        records, key = self._run.records, self._work.key
        note_id = keys.exact_reply(self._run.place.keys_of, key)
        event = await records.find(note_id, ev.InternalNote)
        exact = None if event is None else self._reader.decode(event, records.seq_of(note_id))
        if exact is None:
            raise IdempotencyCollisionError(
                f"the key {key!r} belongs to a reply that this integration did not store; "
                "give this call a new key",
                session_id=self._turn.session_id,
            )
        return StoredReply(earlier.result, exact)

    def delta(self, text: str, *, channel: ev.Channel = "text") -> None:
        """Send more of this call's text to live readers. Never waits."""
        if self._is_open:
            with self._work.receiving():
                self._turn.delta(text, channel=channel)

    def withdraw_text(self) -> None:
        """Take what this call has streamed off readers' screens, and never store it."""
        if self._is_open:
            self._work.withdraw_text()

    async def finish(
        self,
        message: Message,
        *,
        exact: Note | None = None,
        model: str | None = None,
        usage: Usage | None = None,
        events: Iterable[Event] = (),
    ) -> None:
        """Store the reply as a step, with its exact form and `events`, in one batch.

        `message` is what people see, and may have no blocks. If this is cancelled, the batch is
        stored all the same.
        """
        if not self._is_open:
            return
        work = self._work
        try:
            reply = work.checked(ModelReply(message, model, usage))
        except Exception as error:
            await self.fail(error)
            raise
        self._is_open = False
        if exact is not None:
            exact.shown_by = self.step_id
            work.exact = exact.event()
        work.events = list(events)
        await work.finish(reply)

    async def fail(self, error: Exception) -> None:
        """Record a failed attempt. The key stays free, so the call can be made again."""
        if self._is_open:
            self._is_open = False
            await self._work.fail(error)

    def abandon(self) -> None:
        """Record that the attempt was cut off. The key stays free. Never waits."""
        if self._is_open:
            self._is_open = False
            self._work.abandon()
