"""Going on in the workspace that the stored history ran in."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.workspaces import Workspace, WorkspaceRef


def continue_in_workspace(ctx: RunContext[Any], history: Sequence[ai.ModelMessage]) -> None:
    """Pydantic AI has chosen a fresh workspace before any hook could wait for the journal.

    Choosing creates nothing, so the run's `Workspace` object can still be made the stored one.
    """
    chosen, root = ctx.workspace, ctx.root_capability
    if root is None or not chosen.attached or (ref := _last_ref(history)) in (None, chosen.ref):
        return
    fresh = root.get_workspace(ctx, ref=None)
    if fresh is None or fresh is chosen:
        return
    fresh = fresh if isinstance(fresh, Workspace) else Workspace(fresh)
    if (type(fresh.backend), fresh.ref) != (type(chosen.backend), chosen.ref):
        return  # The caller named a workspace.
    stored = root.get_workspace(ctx, ref=ref)
    if stored is not None and stored.ref == ref:
        stored = stored if isinstance(stored, Workspace) else Workspace(stored)
        if type(stored) is type(chosen):
            vars(chosen).update(vars(stored))


def _last_ref(history: Sequence[ai.ModelMessage]) -> WorkspaceRef | None:
    responses = (message for message in reversed(history) if isinstance(message, ai.ModelResponse))
    return next((response.workspace_ref for response in responses if response.workspace_ref), None)
