"""The AG-UI protocol. A thread is a session; a run follows a turn to its end or its next gate."""

from harness_replay.web.ag_ui.routes import run

__all__ = ["run"]
