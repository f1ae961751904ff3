"""The bounds of the web app."""

import msgspec

from harness_replay.limits import MIB


class WebLimits(msgspec.Struct, frozen=True, kw_only=True):
    """Pass as `create_app(..., limits=WebLimits(...))`. Every value must be above zero."""

    # A chat client posts its whole history with each message.
    body_bytes: int = 16 * MIB
    page_items: int = 1000
    # A page ends early at this size, but always holds one event.
    page_bytes: int = 8 * MIB
    # For each process.
    open_streams: int = 10_000
    running_turns: int = 1000
    heartbeat_seconds: float = 15.0
    # How long a client may take nothing before its stream is dropped.
    send_seconds: float = 30.0
    # How often an open stream asks `authorize` again, and how long that may take.
    access_seconds: float = 15.0
    # How often to look for turns that became ready elsewhere.
    resume_seconds: float = 2.0

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if not getattr(self, name) > 0:
                raise ValueError(f"WebLimits.{name} must be above zero")
