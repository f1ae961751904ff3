"""The embedded store: one append-only JSON Lines file a session. See docs/format.md."""

from harness_replay.backends.files.backend import open_files

__all__ = ["open_files"]
