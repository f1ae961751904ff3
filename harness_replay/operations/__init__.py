"""Moving, mending and deleting sessions. docs/operations.md is the manual."""

from harness_replay.operations.copying import CopyReport, CopyResult, copy_session, copy_store
from harness_replay.operations.deleting import (
    PruneReport,
    PruneResult,
    delete_session,
    prune_sessions,
)
from harness_replay.operations.deleting_owner import DeleteReport, delete_sessions
from harness_replay.operations.exporting import export_session
from harness_replay.operations.forking import ForkResult, fork_session
from harness_replay.operations.importing import import_session
from harness_replay.operations.redaction.session import RedactReport, redact_session
from harness_replay.operations.salvaging import Hole, SalvageReport, salvage_session

__all__ = [
    "CopyReport",
    "CopyResult",
    "DeleteReport",
    "ForkResult",
    "Hole",
    "PruneReport",
    "PruneResult",
    "RedactReport",
    "SalvageReport",
    "copy_session",
    "copy_store",
    "delete_session",
    "delete_sessions",
    "export_session",
    "fork_session",
    "import_session",
    "prune_sessions",
    "redact_session",
    "salvage_session",
]
