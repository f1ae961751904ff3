"""An integration's own data, which is stored beside the events that people see."""

from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec

from harness_replay._ids import new_id
from harness_replay.errors import ReplayDecodeError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.journal.encoding import CODEC_ERRORS
from harness_replay.session import keys
from harness_replay.session.turn import Turn, run_of


class Note(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The typed data of an `InternalNote`. Subclass it, add fields and set `topic`.

    A topic begins with the integration's name and a dot, as in "acme.v1.items". Set `is_snapshot`
    on a class whose notes take the place of all earlier ones; a history is read back no further.
    `shown_by` is the id of the public event that shows the same thing. When that event is
    retracted, the note leaves the history with it.
    """

    topic: ClassVar[str]
    is_snapshot: ClassVar[bool] = False

    shown_by: str | None = None

    def event(self, **header: Any) -> ev.InternalNote:
        """The event that stores this note. `header` sets fields such as `event_id`."""
        return ev.InternalNote(topic=self.topic, data=self, **header)


async def store_step(
    turn: Turn,
    messages: Iterable[Message],
    *notes: Note,
    key: str | None = None,
    events: Iterable[Event] = (),
) -> None:
    """Store messages for people and the notes that they show, with `events`, in one batch.

    A note with no `shown_by` gets the step's id. With no messages and no key, only the notes are
    stored. With a known key nothing is. If this is cancelled, the batch is stored all the same.
    """
    messages = list(messages)
    if messages or key is not None:
        key = new_id() if key is None else keys.checked_key(key)
        for note in notes if messages else ():
            note.shown_by = note.shown_by or keys.step(run_of(turn).place.keys_of, key)
        await turn.step(messages, key=key, events=[*(note.event() for note in notes), *events])
    elif batch := [*(note.event() for note in notes), *events]:
        await turn.publish(*batch)


def has_step(turn: Turn, key: str) -> bool:
    """Whether a running turn, or an earlier attempt at it, has stored a step with this key."""
    run = run_of(turn)
    run.check_running()
    return run.records.seq_of(keys.step(run.place.keys_of, keys.checked_key(key))) is not None


class NoteReader:
    """Decodes one integration's notes, and refuses those of a later version of it."""

    def __init__(self, classes: Iterable[type[Note]]) -> None:
        self._classes: dict[str, type[Note]] = {}
        for cls in classes:
            if not (isinstance(cls, type) and issubclass(cls, Note)):
                raise TypeError(f"pass subclasses of Note, not {cls!r}")
            if "." not in getattr(cls, "topic", ""):
                raise TypeError(f"{cls.__name__} needs a topic with a dot, such as 'acme.v1.items'")
            self._classes[cls.topic] = cls
        self.prefixes = tuple(sorted({topic.partition(".")[0] + "." for topic in self._classes}))
        self.snapshots = frozenset(topic for topic, cls in self._classes.items() if cls.is_snapshot)

    def decode(self, event: Event, seq: int | None) -> Note | None:
        """None for an event that is no note of this integration."""
        if not (isinstance(event, ev.InternalNote) and event.topic.startswith(self.prefixes)):
            return None
        try:
            if (cls := self._classes.get(event.topic)) is None:
                raise ValueError(f"its topic {event.topic!r} is unknown; upgrade harness-replay")
            return msgspec.convert(event.data, cls)
        except CODEC_ERRORS as error:
            raise ReplayDecodeError(
                f"the note at seq {seq} of session {event.session_id!r} cannot be read: {error}",
                session_id=event.session_id,
                seq=seq,
            ) from error
