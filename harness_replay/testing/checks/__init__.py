"""Checks that any integration should pass. They need no test framework, no key and no disk.

Write `async def run(turn, script)`, which runs your framework in that turn with the model and the
tools of a `Script`. Then await each function of `CHECKS` with it.
"""

from harness_replay.testing.checks.promises import CHECKS
from harness_replay.testing.checks.script import Script

__all__ = ["CHECKS", "Script"]
