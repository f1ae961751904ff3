"""Moving, mending and deleting sessions."""

from harness_replay.operations.export_format import InvalidExportError
from harness_replay.operations.exporting import export_session
from harness_replay.operations.importing import import_session

__all__ = ["InvalidExportError", "export_session", "import_session"]
