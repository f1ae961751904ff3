"""What a caller asks of a replayer."""

from dataclasses import dataclass, field

from harness_replay._ids import Id, checked_seq


@dataclass(frozen=True)
class StartPos:
    """Where reading starts, inclusive. 0 and 1 both mean the first record."""

    seq: int = 0

    def __post_init__(self) -> None:
        checked_seq(self.seq, "a start position")

    @classmethod
    def beginning(cls) -> "StartPos":
        """The journal's first record."""
        return cls()

    @classmethod
    def from_seq(cls, seq: int) -> "StartPos":
        """The record with this seq, which is included."""
        return cls(seq)


@dataclass(frozen=True)
class StoreReplayRequest:
    """Given to a store's opener."""

    from_seq: int = 0

    def __post_init__(self) -> None:
        checked_seq(self.from_seq, "from_seq")


@dataclass(frozen=True)
class ReplayRequest:
    """Given to a replayer's `open`."""

    session_id: Id | None = None
    loop_id: Id | None = None
    start: StartPos = field(default_factory=StartPos)
    follow: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.start, StartPos):
            raise TypeError("start must be a StartPos, such as StartPos.from_seq(5)")
