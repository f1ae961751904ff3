"""For applications' test suites, with any test runner. docs/testing.md is the manual."""

from harness_replay.testing.checker import ConsumerCheckError, StreamConsumer, check_consumer
from harness_replay.testing.differences import Difference, DivergenceError, NoRecordedRequestsError
from harness_replay.testing.playback import Playback
from harness_replay.testing.recording import Recording
from harness_replay.testing.rerun import RerunResult

__all__ = [
    "ConsumerCheckError",
    "Difference",
    "DivergenceError",
    "NoRecordedRequestsError",
    "Playback",
    "Recording",
    "RerunResult",
    "StreamConsumer",
    "check_consumer",
]
