"""For applications' test suites, with any test runner. docs/testing.md is the manual."""

from harness_replay.testing.checker import ConsumerCheckError, StreamConsumer, check_consumer
from harness_replay.testing.playback import Playback
from harness_replay.testing.recording import Recording

__all__ = ["ConsumerCheckError", "Playback", "Recording", "StreamConsumer", "check_consumer"]
