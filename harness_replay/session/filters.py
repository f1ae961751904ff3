"""Which sessions a listing or a search wants."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from harness_replay._ids import Id, check_type, id_text
from harness_replay.events.open_turns import TurnStatus
from harness_replay.journal.encoding import CODEC_ERRORS, fingerprint, to_json
from harness_replay.journal.index import EVERY_SESSION, Selection
from harness_replay.journal.state import SessionState
from harness_replay.limits import MAX_ID_CHARS
from harness_replay.session.updates import checked_metadata

Condition = Literal["idle", "running", "waiting", "ready", "stuck", "damaged"]

MAX_METADATA_FILTERS = 32


class Filters(NamedTuple):
    owner: str | None = None
    prefix: str = ""
    states: frozenset[str] = frozenset()
    last_turn: str | None = None
    # Keys, with their values as canonical JSON.
    metadata: tuple[tuple[str, bytes], ...] = ()

    @classmethod
    def checked(
        cls,
        owner: Id | None = None,
        prefix: str | None = None,
        state: str | Collection[str] | None = None,
        last_turn: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> "Filters":
        check_type(prefix, str, "prefix")
        if prefix and (len(prefix) > MAX_ID_CHARS or not _could_be_in_an_id(prefix)):
            raise ValueError(
                f"prefix can have {MAX_ID_CHARS} characters, and no control character or surrogate"
            )
        states = [state] if isinstance(state, str) else list(state or ())
        for each in states:
            _check_choice(each, get_args(Condition), "state")
        if last_turn is not None:
            _check_choice(last_turn, get_args(TurnStatus), "last_turn")
        pairs = checked_metadata(metadata)
        if len(pairs) > MAX_METADATA_FILTERS:
            raise ValueError(f"a filter can name {MAX_METADATA_FILTERS} keys of metadata at most")
        try:
            stored = msgspec.json.decode(to_json(pairs))
        except (TypeError, *CODEC_ERRORS) as error:
            raise TypeError(f"the values of metadata must be JSON: {error}") from None
        return cls(
            None if owner is None else id_text(owner, "owner"),
            prefix or "",
            frozenset(states),
            last_turn,
            tuple((key, fingerprint(value)) for key, value in stored.items()),
        )

    def admit(self, session_id: str, state: SessionState) -> bool:
        """Whether all but `states` fit, which depend on the lease and the clock too."""
        details = state.details
        return (
            session_id.startswith(self.prefix)
            and self.owner in (None, details.owner)
            and self.last_turn in (None, state.last_turn)
            and all(fingerprint(details.metadata.get(key)) == value for key, value in self.metadata)
        )

    @property
    def selection(self) -> Selection:
        """What an index is asked for. Every session that fits has these labels."""
        labels = [] if self.owner is None else [_label("owner", self.owner)]
        labels += [_label("metadata", *pair) for pair in self.metadata if pair[1] != b"null"]
        if self.last_turn is not None:
            labels.append(_label("last_turn", self.last_turn))
        # A read can meet damage in any session, with no change to its journal.
        if len(self.states) == 1 and "damaged" not in self.states:
            labels.append(_label("state", *self.states))
        elif self.states and not self.states & {"idle", "damaged"}:
            labels.append(_label("unsettled"))
        return Selection(tuple(labels) or (EVERY_SESSION,), self.prefix)


def typed_value(text: str) -> object:
    """A value of metadata as it is given in a URL or a command: JSON, or else text."""
    try:
        return msgspec.json.decode(text)
    except CODEC_ERRORS:
        return text


def labels_of(state: SessionState) -> list[int]:
    """What an index knows a session by. They hold until its journal changes."""
    details = state.details
    labels = {EVERY_SESSION, *(_label("state", each) for each in _possible_states(state))}
    labels |= {_label("metadata", key, fingerprint(v)) for key, v in details.metadata.items()}
    if details.owner is not None:
        labels.add(_label("owner", details.owner))
    if state.last_turn is not None:
        labels.add(_label("last_turn", state.last_turn))
    if not state.idle:
        labels.add(_label("unsettled"))
    return sorted(labels)


def _possible_states(state: SessionState) -> list[Condition]:
    """Gates expire and writers die, and neither changes a journal."""
    waiting: list[Condition] = ["waiting"] if state.gates else []
    if any(gate.deadline is None for gate in state.gates.values()):
        return waiting
    if state.mid_turn:
        return [*waiting, "running", "stuck"]
    return [*waiting, "ready" if state.turns or state.queue else "idle"]


def _label(*parts: str | bytes) -> int:
    """A hash, so that it has one size, and an index holds no owner's name."""
    data = b"\0".join(
        part if isinstance(part, bytes) else part.encode("utf-8", "surrogatepass") for part in parts
    )
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def _could_be_in_an_id(text: str) -> bool:
    return not any(char < " " or "\ud800" <= char <= "\udfff" for char in text)


def _check_choice(value: object, choices: tuple[str, ...], what: str) -> None:
    if value not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}, not {value!r:.60}")
