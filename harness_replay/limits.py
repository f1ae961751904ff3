"""Every bound that a user can adjust."""

import msgspec

KIB = 1024
MIB = 1024 * KIB

MAX_ID_CHARS = 256
MAX_SEQ = 2**63 - 1
# Larger records go to a blob whatever `offload_bytes` says, so a reader can bound a line.
MAX_INLINE_BYTES = 64 * MIB
# Python 3.11 decodes on the caller's stack, so deeper values could be stored and never read.
MAX_NESTING_LEVELS = 250
# A lease must end, or a dead writer would keep its session for good.
MAX_LEASE_SECONDS = 365 * 86_400


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """Pass as `connect(..., limits=Limits(...))`. Every value must be above zero."""

    record_bytes: int = 64 * MIB
    nesting_levels: int = 100
    offload_bytes: int = 512 * KIB
    subscriber_events: int = 1024
    subscriber_bytes: int = 8 * MIB
    draft_chars: int = MIB
    # The stored size of the model histories and threads that a harness keeps between uses.
    history_bytes: int = 64 * MIB
    # How many prompts may wait in one session.
    queued_prompts: int = 1000
    # How long a PostgreSQL lease outlives its last renewal.
    lease_seconds: float = 10.0
    # How long `send`, `answer` and `interrupt` wait for a writer in another process.
    request_seconds: float = 30.0
    # How long a read keeps retrying an unreachable database.
    outage_seconds: float = 30.0
    # The timer that covers a lost wake-up and notices a dead writer.
    poll_seconds: float = 0.5

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not getattr(self, name) > 0:
                raise ValueError(f"Limits.{name} must be above zero")
        if self.nesting_levels > MAX_NESTING_LEVELS:
            raise ValueError(f"Limits.nesting_levels must be at most {MAX_NESTING_LEVELS}")
        if self.lease_seconds > MAX_LEASE_SECONDS:
            raise ValueError(f"Limits.lease_seconds must be at most {MAX_LEASE_SECONDS}, a year")
