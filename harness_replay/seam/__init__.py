"""What an integration with an agent framework or a model's SDK is built from.

A framework calls its hooks from tasks of its own, and keeps messages in a form of its own. These
names let an integration begin something in one hook and end it in another, and store that form.
"""

from harness_replay.events.history import window
from harness_replay.events.list_diff import ListDiff, apply_diff, diff_lists
from harness_replay.journal.encoding import mend_text
from harness_replay.seam.approvals import (
    GateFunction,
    GateOptions,
    Question,
    ask_all,
    check_deadline,
    refusal,
    remark,
)
from harness_replay.seam.calls import call_key, parse_arguments
from harness_replay.seam.conversation import Conversation, HeldTurn, check_one_run, start_id
from harness_replay.seam.history import History, HistoryEntry
from harness_replay.seam.importing import PastMessage, import_turns
from harness_replay.seam.model_claim import ModelClaim, StoredReply
from harness_replay.seam.notes import Note, has_step, store_step
from harness_replay.seam.observing import observe
from harness_replay.seam.outside import borrow, fold_notes
from harness_replay.seam.tool_claim import Outcome, ToolClaim, tool_call
from harness_replay.session.observing import Observer

__all__ = [
    "Conversation",
    "GateFunction",
    "GateOptions",
    "HeldTurn",
    "History",
    "HistoryEntry",
    "ListDiff",
    "ModelClaim",
    "Note",
    "Observer",
    "Outcome",
    "PastMessage",
    "Question",
    "StoredReply",
    "ToolClaim",
    "apply_diff",
    "ask_all",
    "borrow",
    "call_key",
    "check_deadline",
    "check_one_run",
    "diff_lists",
    "fold_notes",
    "has_step",
    "import_turns",
    "mend_text",
    "observe",
    "parse_arguments",
    "refusal",
    "remark",
    "start_id",
    "store_step",
    "tool_call",
    "window",
]
